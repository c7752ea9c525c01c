"""One rank of the scale benchmark, under Gloo. scale.py says what it prints.

Usage: ringway run --ranks N -- python gloo_scale.py STORE_FILE
"""

import os
import sys
import time
from pathlib import Path

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

COUNT = 1_000_003


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    values = torch.ones(COUNT)
    before, called = status("RssAnon:"), time.time()
    # The TCP store would listen on every interface.
    store = dist.FileStore(sys.argv[1], ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    joined = time.time()
    dist.all_reduce(values[:1], dist.ReduceOp.MAX)
    dist.all_reduce(values)
    reduced = time.time()
    kib = status("RssAnon:") - before
    if not bool((values == ranks).all()):
        sys.exit("wrong sum")
    sockets = sum(entry.is_socket() for entry in Path("/proc/self/fd").iterdir())
    print(
        "scale", called, joined, reduced, kib, sockets, status("Threads:"), flush=True
    )
    dist.barrier()
    dist.destroy_process_group()


def status(field: str) -> int:
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(field) + 1])


if __name__ == "__main__":
    main()
