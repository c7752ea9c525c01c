#!/usr/bin/env bash
# usage: tests/packages.sh CHECK...
# Installs the last commit as users would, and runs an allreduce with each result, outside the checkout.
#
#   crates      `cargo package`, and `cargo install` from the packages
#   dependency  a new project that depends on ringway by git URL, also beside a framework's cudarc
#   git         `cargo install` from a git URL
#   frameworks  `cargo package` for candle and burn, and their examples from the packages
#   wheel       `pip install` of a wheel
#   pip-git     `pip install` from a git URL
#
# PYTHON=python3   one with PyTorch, for the last two; it is left as it is
# PROFILE=release  Cargo's profile
set -euo pipefail
[ $# -gt 0 ] || { sed -n '2,13s/^# \?//p' "$0" >&2; exit 2; }
cd "$(dirname "$0")/.."
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target/packages}")
export CARGO_TARGET_DIR
profile=${PROFILE:-release}
version=$(cargo pkgid | sed 's/.*[@#]//')
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet . "$scratch/source"
url=file://$scratch/source
cd "$scratch"

bench() { "$1" bench --ranks 2 -b 8 -e 8K -f 32 -n 1 | grep 'Out of bounds values *: 0 OK'; }

# unpack CRATE...: and has Cargo take them for the registry's, from here down.
unpack() {
  mkdir -p packages/.cargo
  [ -f packages/.cargo/config.toml ] || echo '[patch.crates-io]' >packages/.cargo/config.toml
  for crate in "$@"; do
    tar -xzmf "$CARGO_TARGET_DIR/package/$crate-$version.crate" -C packages
    [ -f "packages/$crate-$version/LICENSE-MIT" ]
    echo "$crate.path = '$scratch/packages/$crate-$version'" >>packages/.cargo/config.toml
  done
}

# Installing from the packages builds them, so `cargo package` need not.
package() {
  [ ! -d packages ] || return 0
  (cd source && cargo package --quiet --locked --no-verify --workspace --exclude 'ringway-*-mock')
  unpack ringway ringway-{base,bootstrap,collectives,control,cuda,doctor,engine,transport}
}

check_crates() {
  package
  cargo install --quiet --profile "$profile" --root from-crates --path "packages/ringway-$version"
  bench from-crates/bin/ringway
}

check_git() {
  cargo install --quiet --profile "$profile" --root from-git --locked --git "$url" ringway
  bench from-git/bin/ringway
}

check_dependency() (
  cargo new --quiet --vcs none user
  cd user
  cargo add --quiet ringway --git "$url" --no-default-features --features cuda
  cat >src/main.rs <<'END'
fn main() -> ringway::Result<()> {
    let [first, second] = ringway::Group::local(2)?.try_into().unwrap();
    let pending = first.start().all_reduce([40], ringway::Op::Sum);
    second.all_reduce(&mut [2], ringway::Op::Sum)?;
    println!("the sum is {}", pending.wait()?[0]);
    Ok(())
}
END
  cargo run --quiet --profile "$profile" | grep 'the sum is 42'
  # What candle asks of cudarc. The variable stands for a toolkit, and clashes with any version that we name.
  cargo add --quiet cudarc@0.19 --no-default-features --features dynamic-linking,cuda-version-from-build-system
  CUDARC_CUDA_VERSION=12080 cargo build --quiet --profile "$profile" -p ringway-cuda
)

check_frameworks() {
  package
  [ -x from-crates/bin/ringway ] || check_crates
  for crate in ringway-replica ringway-candle ringway-burn; do
    (cd source/integrations && cargo package --quiet --allow-dirty --no-verify -p "$crate" \
      --config "$scratch/packages/.cargo/config.toml")
    unpack "$crate"
  done
  for name in candle burn; do
    (cd "packages/ringway-$name-$version" &&
      cargo install --quiet --debug --root "$scratch/examples" --path . --example "${name}_spirals")
    from-crates/bin/ringway run --ranks 4 -- "examples/bin/${name}_spirals"
  done
}

# use_with_pip FOLDER REQUIREMENT
use_with_pip() {
  "$python" -m venv --system-site-packages "$1"
  MATURIN_PEP517_ARGS="--profile $profile" "$1/bin/pip" install --quiet --ignore-installed "$2"
  bench "$1/bin/ringway"
  "$1/bin/ringway" run --ranks 2 -- "$1/bin/python" -c '
import torch, torch.distributed as dist
dist.init_process_group("ringway")
dist.all_reduce(value := torch.tensor(21))
print("the sum is", value.item())' | grep -c 'the sum is 42' | grep -x 2
}

check_wheel() {
  MATURIN_PEP517_ARGS="--profile $profile" "$python" -m pip wheel --quiet -w dist ./source/integrations/torch
  use_with_pip with-wheel dist/ringway-*-abi3-*manylinux_2_17_*.whl
}

check_pip-git() { use_with_pip with-git "git+$url#subdirectory=integrations/torch"; }

for check in "$@"; do
  echo "== $check"
  "check_$check"
done
