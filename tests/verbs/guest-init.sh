#!/bin/busybox sh
# shellcheck shell=dash
# The first process of the guest that guest.sh boots.
set -e
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /host /scratch /new /job
mount -t proc proc /proc
mount -t devtmpfs dev /dev
while read -r module; do insmod "/modules/$module"; done </modules/order

sharing=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$sharing,ro,cache=loose" host /host
mount -t 9p -o "$sharing" job /job
mount -t tmpfs -o mode=755 scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /new
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount --bind /dev /new/dev
mount -t tmpfs run /new/run
ln -s /proc/self/fd /dev/fd

echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
for nic in all default; do echo 1 >"/proc/sys/net/ipv4/conf/$nic/accept_local"; done
cat - /job/command >/new/run/command <<'END'
set -e
PATH=/usr/sbin:/usr/bin:/sbin:/bin
ip -batch - <<IP
link set lo up
link add veth0 mtu 4200 type veth peer name veth1 mtu 4200
addr add 10.77.0.1/24 dev veth0
addr add 10.77.0.2/24 dev veth1
link set veth0 up
link set veth1 up
IP
rdma link add rxe0 type rxe netdev veth0
rdma link add rxe1 type rxe netdev veth1
END

# A virtio port can be opened only once, so the command writes to a pipe.
{
  status=0
  chroot /new /bin/bash /run/command </dev/null 2>&1 || status=$?
  echo "$status" >/job/status
} | cat >"$(echo /dev/vport*)"
sync
poweroff -f
