"""How a program hands its results to compare.py."""

import json
from contextlib import suppress
from pathlib import Path


def weights_of(model):
    return {name: parameter.detach().flatten().tolist() for name, parameter in model.named_parameters()}


def record(case, rank, *, shared, own, initial=None, weights=None):
    """Call this while the groups live, since their threads show which back end runs them.

    Every rank must have the same `shared` and `weights`. `own` comes from this rank's data, so it must differ.
    """
    threads = set()
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            threads.add((task / "comm").read_text().strip())
    fields = {"shared": shared, "own": own, "initial": initial or {}, "weights": weights or {}}
    text = json.dumps({**fields, "threads": sorted(threads)}, default=lambda tensor: tensor.tolist())
    Path(f"{case}.{rank}.record").write_text(text)
