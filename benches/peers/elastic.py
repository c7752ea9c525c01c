"""Times the loss and the return of a rank on this host, beside Gloo's `reconfigure`.

Run it with a Python that has PyTorch 2.14 or later, and a release build of our wheel.

A group of 17 ranks makes small allreduces until one is killed. Recovery runs from the
SIGKILL until the last survivor has finished an allreduce without it. A new process is
then admitted to the 16. The pause runs from when the first of them stops until the last
has finished an allreduce with it. In PyTorch the ranks exchange their handles through
this process, and both figures include that.
"""

import argparse
import multiprocessing
import os
import re
import secrets
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]
from process import Command, Failed, run

ROOT = Path(__file__).resolve().parents[2]
FORK = multiprocessing.get_context("fork")
TIMEOUT = timedelta(seconds=30)
WARM_UP = 50
# The seconds of each recovery and of each pause.
Times = list[tuple[float, float]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16, help="not counting the one")
    parser.add_argument("--rounds", type=int, default=5, help="in each of three turns")
    options = parser.parse_args()
    build: Command = ["cargo", "build", "--release", "--locked", "--quiet", "--bins"]
    run([*build, "--example", "ringway_elastic"], 1800, cwd=ROOT)
    size, rounds = options.ranks + 1, options.rounds
    times: dict[str, Times] = defaultdict(list)
    for _ in range(3):
        times["Gloo, `reconfigure`"] += in_pytorch("gloo", size, rounds)
        times["ringway, `reconfigure`"] += in_pytorch("ringway", size, rounds)
        times["ringway, `shrink` and `admit`"] += in_rust(size, rounds)
    print("| | recovery, ms | slowest | pause, ms | slowest |\n|---|--:|--:|--:|--:|")
    for name, rows in times.items():
        figures = [f(one) for one in zip(*rows) for f in (statistics.median, max)]
        print(f"| {name} |", " | ".join(f"{1e3 * one:,.0f}" for one in figures), "|")


def in_rust(size: int, rounds: int) -> Times:
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    launcher: Command = [built / "ringway", "run", "--ranks", str(size)]
    program: Command = [built / "examples" / "ringway_elastic", str(rounds)]
    stdout = run([*launcher, "--restarts", str(rounds), "--", *program], 300)
    events: dict[tuple[str, int], list[float]] = defaultdict(list)
    for name, number, when in re.findall(r"\] (\w+) (\d+) (\S+)", stdout):
        events[name, int(number)].append(float(when))
    return [
        (
            max(events["recovered", one]) - events["killed", one][0],
            max(events["resumed", one]) - min(events["paused", one]),
        )
        for one in range(rounds)
    ]


def in_pytorch(backend: str, size: int, rounds: int) -> Times:
    times: Times = []
    with tempfile.TemporaryDirectory(prefix="ringway-elastic-") as scratch:
        # Gloo needs a store. The TCP one would listen on every interface.
        store = dist.FileStore(f"{scratch}/store", -1)
        ranks = [Rank(backend, store, number) for number in range(size)]
        try:
            reconfigure(ranks, 0)
            for number in range(rounds):
                for rank in ranks:
                    rank.pipe.send("work")
                for rank in ranks:
                    rank.receive()
                victim, killed = ranks.pop(number % size), time.time()
                victim.process.kill()
                recovery = reconfigure(ranks, 2 * number + 1) - killed
                victim.process.join()

                ranks.insert(number % size, Rank(backend, store, size + number))
                time.sleep(0.2)
                paused = time.time()
                times.append((recovery, reconfigure(ranks, 2 * number + 2) - paused))
        finally:
            for rank in ranks:
                rank.process.kill()
                rank.process.join()
    return times


def reconfigure(ranks: "list[Rank]", epoch: int) -> float:
    """Returns when the last rank finished its first allreduce."""
    for rank in ranks:
        rank.pipe.send("handle")
    handles = [rank.receive() for rank in ranks]
    for rank in ranks:
        rank.pipe.send((epoch, handles))
    return max(float(rank.receive()) for rank in ranks)


class Rank:
    def __init__(self, backend: str, store: dist.Store, number: int) -> None:
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=serve, args=(backend, store, number, theirs))
        self.process.start()
        self.receive()

    def receive(self) -> str:
        if not self.pipe.poll(4 * TIMEOUT.total_seconds()):
            raise Failed("a rank does not answer")
        return str(self.pipe.recv())


def serve(backend: str, store: dist.Store, number: int, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        store=store,
        rank=number,
        world_size=number + 1,
        timeout=TIMEOUT,
        enable_reconfigure=True,
    )
    pipe.send("ready")
    while True:
        match pipe.recv():
            case "handle":
                pipe.send(dist._get_reconfigure_handle())
            case "work":
                work(backend, pipe)
            case epoch, handles:
                dist._reconfigure(epoch, handles).wait()
                total = torch.ones(1)
                dist.all_reduce(total)
                assert total.item() == len(handles)
                pipe.send(repr(time.time()))


def work(backend: str, pipe: Connection) -> None:
    """Makes allreduces until one fails."""
    values = torch.zeros(1)
    try:
        for _ in range(WARM_UP):
            dist.all_reduce(values)
        pipe.send("warm")
        while True:
            dist.all_reduce(values)
    except RuntimeError:
        # Gloo tells only the ranks whose connection ends, and its `abort` does nothing.
        # Unless each closes its connections in this way, the others wait for their timeout.
        if backend == "gloo":
            epoch = secrets.randbits(62)
            dist._reconfigure(epoch, [dist._get_reconfigure_handle()]).wait()


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(f"elastic.py: {error}")
