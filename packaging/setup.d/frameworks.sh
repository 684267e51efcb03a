# shellcheck shell=bash
# Training frameworks, in a venv that sees the packages of build/venv but leaves them as they are.

probe_frameworks() {
  need_python
  need iproute2 iproute2 env PATH="$PATH:/usr/sbin:/sbin" sh -c 'command -v ip'
}

provide_frameworks() {
  local venv=build/frameworks-venv wanted=packaging/requirements-frameworks.txt
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  is_current $venv $wanted && return
  build/venv/bin/python -m venv --clear --system-site-packages $venv
  build/venv/bin/python -c "$packages" >"$($venv/bin/python -c "$packages")/tests.pth"
  install_requirements $venv $wanted
}
