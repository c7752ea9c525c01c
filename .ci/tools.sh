# shellcheck shell=bash
# Installs what .ci/run needs beyond Rust, and puts it on PATH. Debian only; sourced by .ci/run.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/ringway-tools

debian_packages() {
  local missing=() package as_root=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

debian_packages shellcheck python3-venv

if [ ! -x "$tools/lint/bin/mypy" ] || [ ! -x "$tools/lint/bin/ruff" ]; then
  python3 -m venv "$tools/lint"
  "$tools/lint/bin/pip" install --quiet ruff mypy
fi
ruff() { "$tools/lint/bin/ruff" "$@"; }
mypy() { "$tools/lint/bin/mypy" "$@"; }
