"""Very many operations in progress at once. Quadratic work would outlast the ranks' patience."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, PATIENCE, run, same

# .ci/slow asks for 100,000, with an optimised build.
COUNT, LONG = int(os.environ.get("TEST_OPERATIONS", "10000")), 5 * PATIENCE
# The main thread, the completion thread and those of the futures, with room for some that only seemed to be held up.
MOST_THREADS = 32


def finish(handles):
    for handle in handles:
        if handle is not None:
            handle.wait()
    assert threading.active_count() <= MOST_THREADS


def keep(work, handles):
    return {"kept": lambda: work, "dropped": lambda: None, "futures": work.get_future}[handles]()


@pytest.mark.parametrize(
    ("early", "handles"), [("isend", "kept"), ("isend", "dropped"), ("irecv", "dropped"), ("irecv", "futures")]
)
def test_messages_arrive_in_order(early, handles):
    issued = FORK.Event()

    def body(rank):
        sends = (rank == 0) == (early == "isend")
        numbers = torch.arange(COUNT) if sends else torch.full((COUNT,), -1)
        if rank == 0:
            works = [keep(getattr(dist, early)(number, 1), handles) for number in numbers.split(1)]
            assert threading.active_count() <= MOST_THREADS
            issued.set()
            finish(works)
        else:
            assert issued.wait(LONG)
            for number in numbers.split(1):
                (dist.send if sends else dist.recv)(number, 0)
        (dist.send if sends else dist.recv)(torch.zeros(1, dtype=torch.int64), 1 - rank)
        same(numbers, torch.arange(COUNT))

    run(2, body, timeout=LONG, patience=LONG)


@pytest.mark.parametrize(("tensors", "handles"), [("distinct", "futures"), ("distinct", "dropped"), ("one", "kept")])
def test_collectives_all_take_place(tensors, handles):
    issued = FORK.Event()

    def body(rank):
        # Rank 1 adds 1 in every call.
        totals = torch.zeros(COUNT if tensors == "distinct" else 1, dtype=torch.int64)
        if rank == 0:
            parts = totals.split(1) if tensors == "distinct" else [totals] * COUNT
            works = [keep(dist.all_reduce(part, async_op=True), handles) for part in parts]
            issued.set()
            finish(works)
        else:
            assert issued.wait(LONG)
            for one in torch.ones(COUNT, dtype=torch.int64).split(1):
                dist.all_reduce(one)
        dist.barrier()
        if rank == 0:
            same(totals, torch.full_like(totals, COUNT // len(totals)))

    run(2, body, timeout=LONG, patience=LONG)
