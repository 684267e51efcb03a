# shellcheck shell=bash
# For tests/compat: what netlab makes its hosts with.

probe_compat() {
  local PATH=$PATH:/usr/sbin:/sbin
  need iproute2 iproute2 has tc
}
