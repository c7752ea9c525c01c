# shellcheck shell=sh
# Starts ringway's agent on another host, or joins the one that runs there. It arrives on stdin, and the braces make the
# shell read all of it first. The launcher sends nothing more until it has seen the line below.
{
  echo
  echo 'ringway: awaiting'
  IFS= read -r folder && IFS= read -r python && read -r bytes || exit 1

  # The command of a Python wheel is a module. It needs an interpreter, but not the rest of the wheel.
  loader='
import signal, sys
from importlib import machinery, util
signal.signal(signal.SIGINT, signal.SIG_DFL)
loader = machinery.ExtensionFileLoader("_native", sys.argv[1])
module = util.module_from_spec(util.spec_from_loader("_native", loader))
loader.exec_module(module)
sys.exit(module.run_command([sys.executable, *sys.orig_argv[1:4]], sys.argv[2:]))'
  file=ringway
  if [ -n "$python" ]; then
    file=_native.so
    [ -x "$python" ] || python=python3
  fi
  start() {
    if [ -e "$folder/ringway" ]; then "$folder/ringway" "$@"; else "$python" -c "$loader" "$folder/$file" "$@"; fi
  }

  if [ -n "$folder" ]; then
    [ -d "$folder" ] || exit 86
    start agent --attach -- "$folder"
    exit
  fi

  trap 'rm -rf "$folder"' EXIT
  trap 'exit 1' HUP INT PIPE TERM
  # A folder may be full, or mounted so that nothing in it can be run.
  for base in "${TMPDIR:-/tmp}" /tmp /dev/shm "${HOME:-/tmp}"; do
    folder=$(mktemp -d "$base/ringway.XXXXXXXXXX") || continue
    head -c "$bytes" /dev/zero >"$folder/$file" && chmod 700 "$folder/$file" && [ -x "$folder/$file" ] && break
    rm -rf "$folder"
    folder=
  done 2>/dev/null
  if [ -z "$folder" ]; then
    echo 'no program can be written and run in its temporary folders or its home folder' >&2
    exit 1
  fi
  head -c "$bytes" >"$folder/$file" || exit 1

  # The launcher's copy does not run on another kind of processor, or with an older C library.
  if ! start --version </dev/null >/dev/null; then
    if ! installed=$(command -v ringway); then
      echo "the launcher's copy of ringway does not run there, so install it on that host's PATH" >&2
      exit 1
    fi
    ln -sf "$installed" "$folder/ringway"
  fi
  start agent -- "$folder"
  exit
}
