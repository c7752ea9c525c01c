"""Runs a rank on a core of its own, the same under every launcher.

Usage: pin.py PROGRAM [ARGUMENT...]
"""

import os
import sys
from pathlib import Path


def cores() -> list[int]:
    """The processors that we may use, with second threads of a core last."""
    return sorted(os.sched_getaffinity(0), key=lambda cpu: (not is_first(cpu), cpu))


def is_first(cpu: int) -> bool:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    try:
        return int(siblings.read_text().replace("-", ",").split(",")[0]) == cpu
    except OSError:
        return True


if __name__ == "__main__":
    names = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "LOCAL_RANK")
    rank = next(os.environ[name] for name in names if name in os.environ)
    os.sched_setaffinity(0, {cores()[int(rank)]})
    os.execv(sys.argv[1], sys.argv[1:])
