"""usage: compare.py FOLDER

Checks what programs/record.py left in FOLDER/gloo and FOLDER/switch. It does without PyTorch, which is slow to import.
"""

import json
import math
import sys
from pathlib import Path

RANKS = 2
# A few roundings of a float32, as a share of the value or of 1, whichever is larger.
ROUNDING = 1e-6
# Training must move each tensor so much further than rounding that a wrong gradient would show.
LEAST_MOVE = 100 * ROUNDING


def main(folder):
    control, switched = load(folder / "gloo"), load(folder / "switch")
    require(control.keys() == switched.keys(), f"Gloo recorded {list(control)}, and the switch {list(switched)}")
    for case in control:
        check_run(f"{case} on Gloo", control[case], "gloo")
    for case in switched:
        check_run(f"{case} with the switch", switched[case], "ringway")
    check_notices(folder / "gloo", 0)
    check_notices(folder / "switch", 1)
    for case in control:
        largest = {"weights": 0.0, "shared": 0.0, "own": 0.0}
        for rank in range(RANKS):
            for part, so_far in largest.items():
                where = f"{case}, rank {rank}: {part}"
                largest[part] = max(so_far, compare(where, control[case][rank][part], switched[case][rank][part]))
        summary = f"results differ from Gloo's by {max(largest['shared'], largest['own']):.1e}"
        if moves := distances_moved(switched[case][0]):
            summary = f"weights moved by {max(moves.values()):.1e} and differ by {largest['weights']:.1e}; {summary}"
        print(f"{folder.name}, {case}: {summary}")


def load(run):
    cases = sorted({path.name.split(".")[0] for path in run.glob("*.record")})
    require(cases, f"the run '{run.name}' recorded nothing")
    return {case: [json.loads((run / f"{case}.{r}.record").read_text()) for r in range(RANKS)] for case in cases}


def check_notices(run, expected):
    stderr = (run / "stderr").read_text(errors="replace")
    count = sum("RINGWAY_REPLACE_GLOO" in line for line in stderr.splitlines())
    require(count == expected, f"the run '{run.name}' named the switch on {count} lines, not {expected}:\n{stderr}")


def check_run(where, records, backend):
    for rank, record in enumerate(records):
        threads = record["threads"]
        seen = {
            "gloo": any(name.startswith(("pt_gloo", "gloo_")) for name in threads),
            "ringway": any(name.startswith("ringway") for name in threads),
        }
        only_expected = all(ran == (name == backend) for name, ran in seen.items())
        require(only_expected, f"{where}: rank {rank} should run on {backend} alone, but has the threads {threads}")

    first, second = records
    for part in ("weights", "shared"):
        require(first[part].keys() == second[part].keys(), f"{where}: the ranks recorded different names")
        for name, value in first[part].items():
            require(value == second[part][name], f"{where}: the ranks disagree on {name}")
    require(first["own"] != second["own"], f"{where}: the ranks had the same data")
    for name, distance in distances_moved(first).items():
        require(distance >= LEAST_MOVE, f"{where}: training moved {name} by only {distance:.1e}")


def distances_moved(record):
    return {
        name: max(abs(old - new) for old, new in zip(initial, record["weights"][name], strict=True))
        for name, initial in record["initial"].items()
    }


def compare(where, expected, found):
    """Returns the largest difference between floats. Everything else must be equal."""
    if isinstance(expected, dict) and isinstance(found, dict) and expected.keys() == found.keys():
        return max((compare(f"{where}[{key}]", expected[key], found[key]) for key in expected), default=0.0)
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return compare(where, dict(enumerate(expected)), dict(enumerate(found)))
    mismatch = f"{where} is {expected} on Gloo, and {found} with the switch"
    if isinstance(expected, float) and isinstance(found, float):
        require(math.isfinite(found) and math.isclose(expected, found, rel_tol=ROUNDING, abs_tol=ROUNDING), mismatch)
        return abs(expected - found)
    require(expected == found, mismatch)
    return 0.0


def require(condition, complaint):
    if not condition:
        sys.exit(complaint)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
