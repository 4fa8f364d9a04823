#!/bin/bash
# Two hosts within a test's scratch folder, and the programs that the set-up page runs on them.
# A link to this file acts as the program that it is named after.
set -euo pipefail
top=$(dirname "$(realpath "$0")")
role=$(basename "$0")
if [ "$role" = shims.sh ]; then
    role=$1
    shift
fi
home=$top/$HOSTNAME

case $role in
install) # BINARY
    chmod +x "$0"
    mkdir bin
    for name in apt scp ssh systemctl; do ln -s ../shims.sh bin/$name; done
    mkdir -p alpha/root beta/root
    cp "$1" alpha/root/twinlog_0.1.0_amd64.deb
    ;;
host) # NAME SOCKET
    exec unshare --mount --uts "$top/shims.sh" boot "$@"
    ;;
boot)
    cd "$1"
    mkdir bin layers
    mkfifo start
    echo "$1" >/proc/sys/kernel/hostname
    mount -t tmpfs none layers
    for shared in /etc /var/lib; do
        mkdir -p layers$shared/{upper,work}
        mount -t overlay -o "lowerdir=$shared,upperdir=layers$shared/upper,workdir=layers$shared/work" none $shared
    done
    rm -rf /etc/twinlog /var/lib/twinlog
    mount --bind srv /srv
    mount -t tmpfs none /run
    mkdir /run/postgresql
    ln -s "$2" /run/postgresql/.s.PGSQL.5432
    echo $$ >host.new
    mv host.new host.pid
    exec sleep infinity
    ;;
unit) # NAME
    read -r <"$1/start"
    echo $$ >"$1/daemon.pid"
    exec bin/ssh "$1" "TWINLOG_UNIT=twinlog.service exec twinlog run &>$top/$1/log"
    ;;
ssh) # HOST COMMAND...
    home=$top/$1
    shift
    PATH=$home/bin:$top/bin:/usr/sbin:/usr/bin:/sbin:/bin
    exec nsenter --mount --uts --target "$(<"$home/host.pid")" bash -c "cd $home/root; $*"
    ;;
scp) # [-p] FILE... HOST:DIRECTORY
    if [ "$1" = -p ]; then shift; fi
    to=${!#}
    directory=${to#*:}
    for file in "${@:1:$#-1}"; do
        tar -cC "$(dirname "$file")" "$(basename "$file")" | "$top/bin/ssh" "${to%%:*}" "tar -xC ${directory:-.}"
    done
    ;;
apt) # install [-y] PACKAGE
    install "${!#}" "$home/bin/twinlog"
    mkdir /etc/twinlog
    ;;
systemctl)
    case $* in
    "enable --now twinlog")
        touch "$home/enabled"
        echo >"$home/start"
        ;;
    "disable --now twinlog.service")
        rm "$home/enabled"
        kill "$(<"$home/daemon.pid")"
        ;;
    *) exit 1 ;;
    esac
    ;;
esac
