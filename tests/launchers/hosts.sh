#!/bin/sh
# Builds two hosts inside fresh namespaces, and runs its arguments on the first.
#
#   h1  eth0 10.9.0.1 ---- eth0 10.9.0.2  h2      both have docker0, 172.17.0.1, leading nowhere
set -eu

mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir "$HOME" "$TMPDIR"
cd "$HOME"
printf '127.0.0.1 localhost\n10.9.0.1 h1\n10.9.0.2 h2\n' >hosts
mount --bind hosts /etc/hosts
echo 'hosts: files' >nsswitch.conf
mount --bind nsswitch.conf /etc/nsswitch.conf

touch h1.net h1.uts h2.net h2.uts
mount --bind /proc/self/ns/net h1.net
mount --bind /proc/self/ns/uts h1.uts
unshare --net=h2.net --uts=h2.uts true

# Stands in for ssh: `on HOST COMMAND...`.
cat >on <<'END'
#!/bin/sh
host=$1
shift
exec nsenter --net="$HOME/$host.net" --uts="$HOME/$host.uts" sh -c "$*"
END
chmod +x on

ip link add eth0 type veth peer name eth0 netns "$HOME/h2.net"
for number in 1 2; do
  ./on "h$number" "set -e
    hostname h$number
    ip link add docker0 type veth peer name container
    ip address add 172.17.0.1/16 dev docker0
    ip address add 10.9.0.$number/24 dev eth0
    for nic in lo eth0 docker0 container; do ip link set \$nic up; done"
done

# Not by exec: the first process of a pid namespace has to reap its orphans.
"$@"
exit
