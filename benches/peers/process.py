"""Running other programs, always within a time limit."""

import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

Command = Sequence[str | Path]


class Failed(Exception):
    """Something that the benchmark needs did not work; the text is for the user."""


def run(
    command: Command,
    timeout_s: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """Returns the program's stdout. Its stderr goes to ours."""
    shown = shlex.join(map(str, command))
    try:
        child = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        raise Failed(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        stdout, _ = child.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise Failed(f"no end after {timeout_s:g} s: {shown}") from None
    finally:
        stop(child)
    if child.returncode != 0:
        raise Failed(f"exit code {child.returncode}: {shown}")
    return stdout


def stop(child: subprocess.Popen[str]) -> None:
    # A launcher ends its ranks on SIGTERM; after SIGKILL they could spoil the next run.
    child.terminate()
    try:
        child.wait(timeout=10)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
