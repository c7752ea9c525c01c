# shellcheck shell=bash
# Installs what .ci/run needs beyond Rust, and puts it on PATH. Debian only; sourced by .ci/run and .ci/slow.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/ringway-tools

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

debian_packages() {
  local missing=() package policy=/usr/sbin/policy-rc.d ours='' status=0
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  as_root apt-get update -qq
  # Debian starts a daemon when it is installed, unless this file says no. The tests start their own.
  if [ ! -e "$policy" ]; then
    ours=yes
    printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"
  fi
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" || status=$?
  [ -z "$ours" ] || as_root rm "$policy"
  return "$status"
}

# conda_program NAME PACKAGE PROGRAM: offers PROGRAM of conda-forge's PACKAGE as NAME.
# Each package has a prefix of its own, since the MPIs conflict. No prefix goes on PATH, where its
# compilers and its Python would hide the system's.
conda_program() {
  local wrapper=$tools/bin/$1 prefix=$tools/$2 program=$tools/$2/bin/$3
  if [ -x "$wrapper" ] && [ -x "$program" ]; then return 0; fi
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed to install $2, and is not on PATH" >&2
    return 1
  fi
  rm -rf "$prefix"
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$2" || return
  mkdir -p "$tools/bin"
  printf '#!/usr/bin/env bash\nexec %q "$@"\n' "$program" >"$wrapper"
  chmod +x "$wrapper"
}

linting=(shellcheck python3-venv)
namespaces=(iproute2 nftables util-linux binutils openssh-client openssh-server)
slurm=(munge slurmctld slurmd slurm-client slurm-wlm-basic-plugins)
fuzzing=(g++)
browser=(chromium)
counting=(valgrind)
guest=(qemu-system-x86 busybox-static cpio kmod xz-utils ibverbs-providers)
rdma_sys=(libibverbs-dev librdmacm-dev libclang-14-dev pkg-config)
debian_packages "${linting[@]}" "${fuzzing[@]}" "${namespaces[@]}" "${slurm[@]}" "${guest[@]}" \
  "${rdma_sys[@]}" "${browser[@]}" "${counting[@]}"
# rdma-sys does not build with a newer one.
export LIBCLANG_PATH=/usr/lib/llvm-14/lib

# The MPIs get the names that Debian gives them, so that the tests find either.
conda_program torchrun pytorch-cpu torchrun
conda_program mpirun.openmpi openmpi mpirun
conda_program mpiexec.mpich mpich mpiexec
export PATH=$PATH:/usr/sbin:$tools/bin

if [ ! -x "$tools/lint/bin/mypy" ] || [ ! -x "$tools/lint/bin/ruff" ]; then
  python3 -m venv "$tools/lint"
  "$tools/lint/bin/pip" install --quiet ruff mypy
fi
ruff() { "$tools/lint/bin/ruff" "$@"; }
mypy() { "$tools/lint/bin/mypy" "$@"; }

torch_python=$tools/pytorch-cpu/bin/python

# python_with_wheel FOLDER PROFILE: makes an environment with PyTorch, the tools of its tests and our wheel.
python_with_wheel() {
  rm -rf "$1"
  "$torch_python" -m venv --system-site-packages "$1"
  "$1/bin/pip" install --quiet maturin pytest expecttest
  "$1/bin/maturin" build --quiet --locked --profile "$2" --manifest-path integrations/torch/Cargo.toml --out "$1/dist"
  "$1/bin/pip" install --quiet "$1"/dist/*.whl
}
