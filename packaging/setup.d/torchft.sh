# shellcheck shell=bash
# torchft, in a venv that sees the packages of build/venv. It comes after the python group.

probe_torchft() {
  need_python
  need iproute2 iproute2 env PATH="$PATH:/usr/sbin:/sbin" sh -c 'command -v ip'
}

provide_torchft() {
  provide_overlay build/torchft-venv packaging/requirements-torchft.txt --system-site-packages
}
