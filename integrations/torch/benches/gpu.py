"""Times an allreduce of tensors on a GPU, beside Gloo, host tensors and bare copies, and prints Markdown.

Start it as every rank of a job. It times as compare.py does. With `--device cpu` it only checks itself.
"""

import argparse
import os
from typing import cast

import torch
import torch.distributed as dist
from compare import Step, all_reduce, race, say

SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20]
HEADINGS = ["Size, B", "ringway, µs", "Gloo", "Host tensors", "Copies", "Gloo / ringway", "ringway / the larger"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--largest-mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    options = parser.parse_args()
    os.environ["RINGWAY_TRANSPORT"] = "tcp"
    torch.set_num_threads(1)
    dist.init_process_group("ringway")
    ours, gloo = (cast(dist.ProcessGroup, dist.new_group(backend=backend)) for backend in ("ringway", "gloo"))
    device = torch.device(options.device)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "no GPU, so these figures mean nothing"
    say(f"\n{dist.get_world_size()} ranks on {name}, PyTorch {torch.__version__}\n")
    say(f"| {' | '.join(HEADINGS)} |\n|{'--:|' * len(HEADINGS)}")
    for size in (size for size in SIZES if size <= options.largest_mib << 20):
        on_device = [all_reduce(ours, size, device), all_reduce(gloo, size, device), copies(size, device)]
        first, second, bare = (finished(step, device) for step in on_device)
        times = staged, gloos, host, copied = race([first, second, all_reduce(ours, size), bare], options.rounds)
        gain, overhead = gloos / staged, staged / max(host, copied)
        cells = [f"{size:,}", *(f"{seconds * 1e6:,.1f}" for seconds in times)]
        cells.append(judge(gain, gain >= (2 if size >= 1 << 20 else 1)))
        cells.append(judge(overhead, overhead <= 1.15 or size < 64 << 20))
        say(f"| {' | '.join(cells)} |")
    say("\nThe goals are twice Gloo's speed from 1 MiB, its speed below, and from 64 MiB at most 1.15 times the larger")
    say("of the times for host tensors and for the copies. Misses are in bold.")
    dist.destroy_process_group()


def copies(size: int, device: torch.device) -> Step:
    """To pinned memory, and back."""
    tensor = torch.zeros(size, dtype=torch.uint8, device=device)
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    return lambda: tensor.copy_(pinned.copy_(tensor, non_blocking=True), non_blocking=True)


def finished(step: Step, device: torch.device) -> Step:
    """Gloo returns once its copy back is queued."""

    def run() -> None:
        step()
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    return run


def judge(ratio: float, is_met: bool) -> str:
    return f"{ratio:.2f}" if is_met else f"**{ratio:.2f}**"


if __name__ == "__main__":
    main()
