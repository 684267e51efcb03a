# shellcheck shell=bash
# For tests/compat: what netlab makes its hosts with, and a reader for the Kubernetes manifest. It
# comes after the python group.

probe_compat() {
  local PATH=$PATH:/usr/sbin:/sbin
  need iproute2 iproute2 has tc
}

provide_compat() { add_to_test_venv PyYAML; }
