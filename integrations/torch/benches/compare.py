"""Times ringway beside Gloo from Python, and prints Markdown.

Start it as every rank of a job. Both back ends live in the same processes, keep to TCP, and take turns. A time is the
slowest rank's, and the median of the rounds. Results are checked before anything is timed.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

Step = Callable[[], object]

SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]
BATCH_SECONDS = 0.1
LAYERS, WIDTH, TOKENS = 8, 512, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="+", choices=["all_reduce", "ddp", "fsdp2"])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=9, metavar="N")
    options = parser.parse_args()
    os.environ["RINGWAY_TRANSPORT"] = "tcp"
    torch.set_num_threads(1)
    dist.init_process_group("ringway")
    groups = [cast(dist.ProcessGroup, dist.new_group(backend=backend)) for backend in ("ringway", "gloo")]
    say(f"{dist.get_world_size()} ranks, PyTorch {torch.__version__}\n")
    say("| Work | ringway | Gloo | Gloo / ringway |\n|---|--:|--:|--:|")
    for work in options.work:
        if work == "all_reduce":
            for size in SIZES:
                ours, gloos = race([all_reduce(group, size) for group in groups], options.rounds)
                say(f"| allreduce of {size:,} B | {ours * 1e6:,.1f} µs | {gloos * 1e6:,.1f} µs | {gloos / ours:.2f} |")
        else:
            steps = [training(group, work) for group in groups]
            # The second loss depends on the first gradients.
            torch.testing.assert_close(*([step(), step()] for step in steps), rtol=1e-4, atol=0)
            ours, gloos = race(steps, options.rounds, batch=1)
            say(f"| {work} step | {ours * 1e3:,.0f} ms | {gloos * 1e3:,.0f} ms | {gloos / ours:.2f} |")
    dist.destroy_process_group()


def all_reduce(group: dist.ProcessGroup, size: int, device: torch.device | None = None) -> Step:
    ranks, pattern = group.size(), torch.arange(size // 4, device=device).remainder(251).float()
    tensor = pattern + group.rank()
    dist.all_reduce(tensor, group=group)
    if not torch.equal(tensor, pattern * ranks + ranks * (ranks - 1) // 2):
        sys.exit(f"wrong result on {dist.get_backend(group)}")
    tensor.zero_()
    return lambda: dist.all_reduce(tensor, group=group)


def training(group: dist.ProcessGroup, way: str) -> Step:
    """A step of a transformer with 25.2 million parameters, which returns the loss."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(LAYERS)]
    model: nn.Module = nn.Sequential(*layers)
    if way == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    else:
        mesh = DeviceMesh.from_group(group, "cpu")
        for part in (*layers, model):
            fully_shard(part, mesh=mesh)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs, targets = torch.randn(2, 1, TOKENS, WIDTH, generator=torch.Generator().manual_seed(group.rank()))

    def step() -> float:
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        torch.autograd.backward(loss)
        optimiser.step()
        return loss.item()

    return step


def race(steps: list[Step], rounds: int, batch: int | None = None) -> list[float]:
    batches = [batch or max(1, int(BATCH_SECONDS / timed(step, 5))) for step in steps]
    times = [[timed(step, count) for step, count in zip(steps, batches)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def timed(step: Step, count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / count, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    main()
