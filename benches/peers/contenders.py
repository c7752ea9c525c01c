"""How each contender is started, on this host, and how its times are read."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from pin import cores
from process import Command, Failed, run
from programs import HERE, Programs

MPIS = ("mpi", "impi")
PEERS = ("gloo", *MPIS)
ALGORITHMS = ("ring", "tree", "doubling", "circulant", "star")
NAMES = ("ringway", *PEERS, "sockets", "floor", "bf16", *ALGORITHMS)
TCP, SHM = "tcp", "shm"
TRANSPORTS = {TCP: "loopback TCP", SHM: "shared memory"}
ONLY_OVER = {TCP: ("gloo", "sockets"), SHM: ("impi", "floor", "bf16")}
MPI_BTL = {TCP: "tcp,self --mca btl_tcp_if_include lo", SHM: "sm,self"}
ALL_REDUCE, BARRIER = "all_reduce", "barrier"
OTHERS = (
    "broadcast",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "gather",
    "scatter",
    "all_to_all",
    "sendrecv",
)
COLLECTIVES = (ALL_REDUCE, BARRIER, *OTHERS)

Case = tuple[str, int]
"""A collective, and the bytes of its whole buffer."""

# Inherited, these would change who the ranks think they are, or their transport.
FOREIGN = ("OMPI_COMM_", "PMI", "SLURM_", "RINGWAY_IFNAME", "RINGWAY_ADVERTISE")


@dataclass(frozen=True)
class Entry:
    """One way to run a contender."""

    name: str
    ranks: int
    transport: str
    pinned: bool

    def __str__(self) -> str:
        return f"{self.name}, {self.ranks} ranks{', pinned' if self.pinned else ''}"


def entries(name: str, ranks: int, transport: str) -> list[Entry]:
    """Ranks are pinned if each can have a core. A peer also runs free, and its best counts."""
    if name in ("sockets", "floor") and ranks != 2:
        return []
    if ranks > len(cores()):
        return [Entry(name, ranks, transport, pinned=False)]
    choices = (True, False) if name in PEERS else (True,)
    return [Entry(name, ranks, transport, pinned) for pinned in choices]


def measure(
    entry: Entry,
    cases: Sequence[Case],
    programs: Programs,
    batch_ms: int,
    timeout_s: float,
) -> dict[Case, float | None]:
    """Returns microseconds by case, or None where the contender lacks the call."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN)}
    env |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "RINGWAY_TRANSPORT": entry.transport,
        "RINGWAY_ALGO": entry.name if entry.name in ALGORITHMS else "auto",
    }
    if entry.name == "impi":
        env |= intel_settings(entry, programs)
    programs.shared_file.unlink(missing_ok=True)
    words = [str(word) for case in cases for word in case]
    stdout = run([*command(entry, programs), str(batch_ms), *words], timeout_s, env)
    lines = re.findall(
        r"^(?:\[0\] )?(\w+) (\d+) (?:(\d+\.\d+)|unsupported)$", stdout, re.MULTILINE
    )
    times = {
        (name, int(size)): float(time) if time else None for name, size, time in lines
    }
    if list(times) != list(cases):
        raise Failed(f"expected a time for each collective and size, got: {stdout!r}")
    return times


def command(entry: Entry, programs: Programs) -> Command:
    """The command line, less the arguments that method.h describes. It builds what it names."""
    pin: Command = [sys.executable, HERE / "pin.py"] if entry.pinned else []
    return [*launcher(entry, programs), *pin, *program(entry, programs)]


def intel_settings(entry: Entry, programs: Programs) -> dict[str, str]:
    settings = {
        "I_MPI_ROOT": str(programs.intel),
        "I_MPI_FABRICS": "shm",
        "I_MPI_PIN": "off",
    }
    if entry.ranks > len(cores()):
        settings |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    return settings


def launcher(entry: Entry, programs: Programs) -> Command:
    if entry.name == "impi":
        local = f"-launcher fork -localhost 127.0.0.1 -hosts 127.0.0.1 -n {entry.ranks}"
        return [programs.intel / "bin" / "mpiexec.hydra", *local.split()]
    if entry.name != "mpi":
        return [programs.launcher, "run", "--ranks", str(entry.ranks), "--"]
    # Open MPI spins by default, which is ruinous when ranks share a core.
    crowded = entry.ranks > len(cores())
    options = (
        f"-n {entry.ranks} --allow-run-as-root --oversubscribe --bind-to none"
        f" --mca mpi_yield_when_idle {int(crowded)}"
        f" --mca pml ob1 --mca btl {MPI_BTL[entry.transport]}"
    )
    return [programs.peer("mpirun"), *options.split()]


def program(entry: Entry, programs: Programs) -> Command:
    match entry.name:
        case "gloo":
            return [
                programs.peer("python"),
                HERE / "gloo_collectives.py",
                programs.shared_file,
            ]
        case "mpi":
            return [programs.mpi]
        case "impi":
            return [programs.intel_mpi]
        case "floor":
            return [programs.floor, programs.shared_file]
        case "bf16":
            return [programs.ringway, "--bf16"]
        case "sockets":
            return [programs.sockets]
        case _:
            return [programs.ringway]
