"""torchft's ProcessGroupGloo, configured again for each quorum: both ranks, each alone, then both in reverse order."""

import os
from datetime import timedelta

import torch
from record import record
from torch.distributed import ReduceOp
from torchft import ProcessGroupGloo

rank = int(os.environ["RANK"])
store = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
group = ProcessGroupGloo(timeout=timedelta(seconds=60))


def gradient(rank, quorum):
    return torch.randn(1000, generator=torch.Generator().manual_seed(2 * quorum + rank))


for quorum, members in enumerate([[0, 1], [rank], [1, 0]]):
    prefix = f"{store}/quorum{quorum}/{members[0]}"
    group.configure(prefix, f"replica{rank}", members.index(rank), len(members), quorum, 0, 1, members)
    total = gradient(rank, quorum)
    group.allreduce([total], ReduceOp.SUM).wait()
    torch.testing.assert_close(total, sum(gradient(member, quorum) for member in members))
    first = torch.tensor([rank])
    group.broadcast_one(first, 0).get_future().wait()
    assert first.item() == members[0]
    if len(members) > 1:
        record(f"quorum{quorum}", rank, shared={"sum": total, "first": first}, own=gradient(rank, quorum))

group.shutdown()
