#!/bin/sh
# two_hosts.sh COMMAND...: runs a command on the first of two test hosts, 10.9.0.1 and 10.9.0.2.
# Each is a network namespace with a host name of its own. They exist only inside this process's own
# namespaces, have no link but `wire` between them, and vanish with it.
#
# two_hosts.sh --on ADDRESS WORDS...: runs a shell command on one of them, as ssh would.
set -eu
PATH=$PATH:/usr/sbin:/sbin
case $1 in
  --on)
    host=host${2##*.}
    shift 2
    exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
    ;;
  --inside)
    shift
    mount -t tmpfs none /run
    ip netns add host1
    ip netns add host2
    ip link add name wire netns host1 type veth peer name wire netns host2
    for number in 1 2; do
      ip -n host$number address add 10.9.0.$number/24 dev wire
      ip -n host$number link set wire up
      ip -n host$number link set lo up
    done
    ip netns exec host1 unshare --uts sh -c 'hostname host1; exec "$@"' sh "$@"
    ;;
  *) exec unshare --user --map-root-user --net --mount --pid --fork --kill-child --mount-proc "$0" --inside "$@" ;;
esac
