#!/usr/bin/env bash
# usage: tests/verbs/guest.sh COMMAND...
# Runs COMMAND as root in an emulated guest that has no network interface and two Soft-RoCE devices:
#
#   rxe0 on veth0 10.77.0.1/24  <-- veth pair -->  rxe1 on veth1 10.77.0.2/24
#
# The guest sees this host's files, and what it writes is thrown away. It needs no root, but Debian and:
#   qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers xz-utils
# The exit code is COMMAND's, 124 after GUEST_TIMEOUT seconds (600), or 125 if the guest failed.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
here=$(dirname "$(readlink -f "$0")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ringway-tools/guest
# The crypto API asks for crc32_generic by name, so nothing is seen to depend on it.
modules=(virtio_pci virtio_console 9pnet_virtio 9p overlay crc32_generic ib_uverbs rdma_rxe veth dummy)

for tool in qemu-system-x86_64 busybox cpio depmod rdma xz; do
  command -v "$tool" >/dev/null || { echo "the guest needs $tool: see the top of $0" >&2 && exit 125; }
done

# Unpacks Debian's kernel, and the modules in the order in which they load.
fetch_kernel() {
  local package version file
  rm -rf "$cache/kernel"
  mkdir -p "$cache/kernel/root/modules"
  cd "$cache/kernel"
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image-[0-9]/ { print $2 }')
  apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package"
  dpkg-deb -x ./*.deb package
  [ -d package/lib/modules ] || { mkdir -p package/lib && ln -s ../usr/lib/modules package/lib/modules; }
  version=$(ls package/lib/modules/)
  depmod -b package "$version"
  modprobe -C /dev/null -d "$PWD/package" -S "$version" -a --show-depends "${modules[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r file; do
    basename "${file%.xz}" >>root/modules/order
    xz -dcf "$file" >"root/modules/$(basename "${file%.xz}")"
  done
  mv "package/boot/vmlinuz-$version" vmlinuz
  rm -rf package ./*.deb
}

mkdir -p "$cache"
(
  flock 9
  [ -e "$cache/kernel/vmlinuz" ] || fetch_kernel >&2
) 9>"$cache/lock"

job=$(mktemp -d) qemu=''
trap '[ -z "$qemu" ] || kill "$qemu" 2>/dev/null; rm -rf "$job"' EXIT
cp -r "$cache/kernel/root" "$job/root"
install -D "$(command -v busybox)" "$job/root/bin/busybox"
install "$here/guest-init.sh" "$job/root/init"
(cd "$job/root" && find . | cpio --quiet -o -H newc) >"$job/initrd"
{
  printf 'export PATH=%q SOFT_ROCE_GUEST=1\ncd %q\nexec' "$PATH" "$PWD"
  printf ' %q' "$@"
} >"$job/command"

mkfifo "$job/output"
cat "$job/output" &
# Held open, so that the reader ends even if QEMU never starts.
exec 7>"$job/output"
sharing=security_model=none,multidevs=remap
# The emulator would claim that its string instructions are fast, and run them a byte at a time.
timeout -k 5 "${GUEST_TIMEOUT:-600}" qemu-system-x86_64 -accel tcg -cpu max,-erms,-fsrm -m 2048 \
  -nodefaults -nic none -display none -no-reboot -kernel "$cache/kernel/vmlinuz" -initrd "$job/initrd" \
  -append 'console=ttyS0 quiet panic=-1 mitigations=off' -serial "file:$job/console" \
  -device virtio-serial-pci -chardev "file,id=output,path=$job/output" -device virtserialport,chardev=output \
  -virtfs "local,path=/,mount_tag=host,readonly=on,$sharing" \
  -virtfs "local,path=$job,mount_tag=job,$sharing" </dev/null &
qemu=$! status=0
wait "$qemu" || status=$?
qemu=''
exec 7>&-
wait
[ ! -s "$job/status" ] || exit "$(<"$job/status")"
echo "the guest gave no exit code, and QEMU's is $status. The end of its console:" >&2
tail -n 40 "$job/console" >&2
[ "$status" = 124 ] && exit 124 || exit 125
