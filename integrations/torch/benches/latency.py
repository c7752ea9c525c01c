"""Times small calls from Python beside Gloo, and shows what Python adds to an allreduce. It prints Markdown.

Start it as every rank of a job on one host, with PyTorch 2.14 or later. All that is compared takes turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from compare import Step, all_reduce, race, say, timed
from torch._C import _distributed_c10d as c10d

CALLS = 5000


class Done(dist.Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class DoNothing(c10d.Backend):
    def getBackendName(self) -> str:
        return "nothing"

    def allreduce(self, tensors: Any, opts: Any) -> dist.Work | None:
        return Done()


class ReturnNothing(DoNothing):
    """The least that a back end can do. It serves only blocking calls."""

    def allreduce(self, tensors: Any, opts: Any) -> dist.Work | None:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["tcp", "shm"], default="tcp")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=15, metavar="N")
    options = parser.parse_args()
    os.environ["RINGWAY_TRANSPORT"] = options.transport
    torch.set_num_threads(1)
    dist.init_process_group("ringway")
    groups = [new_group(backend) for backend in ("ringway", "gloo")]
    say(f"{dist.get_world_size()} ranks over {options.transport}, PyTorch {torch.__version__}\n")
    say("| Call | ringway, µs | Gloo, µs | Gloo / ringway |\n|---|--:|--:|--:|")
    for name, call in CALLS_OF_SERVERS.items():
        ours, gloos = race([call(group) for group in groups], options.rounds)
        say(f"| {name} | {ours * 1e6:,.1f} | {gloos * 1e6:,.1f} | {gloos / ours:.1f} |")
    show_overhead(groups[0], groups[1], options.rounds)
    dist.destroy_process_group()


def new_group(backend: str) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend=backend))


def broadcast_objects(group: dist.ProcessGroup) -> Step:
    request = {"tokens": [1, 2, 3], "temperature": 0.7}
    objects = [request if group.rank() == 0 else None]
    dist.broadcast_object_list(objects, 0, group)
    check(objects == [request], group)
    return lambda: dist.broadcast_object_list(objects, 0, group)


def all_gather(group: dist.ProcessGroup) -> Step:
    own, parts = torch.tensor([group.rank()]), [torch.tensor([-1]) for _ in range(group.size())]
    dist.all_gather(parts, own, group)
    check(torch.cat(parts).tolist() == list(range(group.size())), group)
    return lambda: dist.all_gather(parts, own, group)


def round_trip(group: dist.ProcessGroup) -> Step:
    """Between ranks 0 and 1."""
    rank = group.rank()
    tensor, calls = torch.tensor([rank]), {0: (dist.send, dist.recv), 1: (dist.recv, dist.send)}.get(rank, ())

    def step() -> None:
        for call in calls:
            call(tensor, 1 - rank, group)

    step()
    check(rank > 1 or tensor.item() == 0, group)
    return step


CALLS_OF_SERVERS = {
    "`all_reduce` of 8 B": lambda group: all_reduce(group, 8),
    "`broadcast_object_list` of a small dict": broadcast_objects,
    "`all_gather` of 8 B": all_gather,
    "`send` and `recv` of 8 B, there and back": round_trip,
}


def show_overhead(ours: dist.ProcessGroup, gloo: dist.ProcessGroup, rounds: int) -> None:
    steps = [all_reduce(ours, 8), idle_call(DoNothing), idle_call(ReturnNothing)]
    times = [[time_from_rust(gloo), *(timed(step, CALLS) * 1e6 for step in steps)] for _ in range(rounds)]
    rust, python, nothing, least = (statistics.median(column) for column in zip(*times))
    say(f"\nAn allreduce of 8 B takes {rust:.1f} µs from Rust, and {python:.1f} µs from Python. The difference is")
    say(f"- {(python - rust) / nothing:.2f} times the {nothing:.1f} µs of a back end that only returns a handle")
    say(f"- {(python - rust) / least:.2f} times the {least:.1f} µs of a back end that returns None")


def idle_call(backend: type[c10d.Backend]) -> Step:
    name = backend.__name__.lower()
    dist.Backend.register_backend(name, lambda store, rank, size, timeout: backend(rank, size), devices=["cpu"])
    group, tensor = new_group(name), torch.zeros(2)
    return lambda: dist.all_reduce(tensor, group=group)


def time_from_rust(gloo: dist.ProcessGroup) -> float:
    """Rank 0 runs `ringway bench`, and gets its time in place, in µs. The other ranks sleep in Gloo meanwhile."""
    micros = 0.0
    if gloo.rank() == 0:
        command = [sys.executable, "-m", "ringway", "bench", "--ranks", str(gloo.size()), "-b", "8", "-e", "8"]
        env = {"RINGWAY_TRANSPORT": os.environ["RINGWAY_TRANSPORT"]}
        printed = subprocess.check_output([*command, "-n", str(CALLS), "-w", "500"], env=env, text=True)
        [row] = [line.split() for line in printed.splitlines() if not line.startswith("#")]
        micros = float(row[9])
    dist.barrier(gloo)
    return micros


def check(is_right: bool, group: dist.ProcessGroup) -> None:
    if not is_right:
        sys.exit(f"wrong result on {dist.get_backend(group)}")


if __name__ == "__main__":
    main()
