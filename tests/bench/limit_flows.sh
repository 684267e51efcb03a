#!/usr/bin/env bash
# limit_flows.sh RATE COMMAND [ARG...]
#
# Runs COMMAND on a host of netlab.sh, with each connection that it opens limited to RATE, as cloud
# networks limit a flow. Connections are told apart by eight bits of their port, so two rarely share.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
: "${NETLAB_HOST:?run this on a host of netlab.sh}"

{
  echo "qdisc replace dev eth0 root handle 1: htb"
  for ((class = 1; class <= 256; class++)); do
    echo "class add dev eth0 parent 1: classid 1:$class htb rate $1 burst 128kb cburst 128kb quantum 65536"
    echo "filter add dev eth0 parent 1: protocol ip prio 1 u32" \
      "match ip sport $((2 * class - 2)) 0x1fe flowid 1:$class"
  done
} | tc -batch -
exec "${@:2}"
