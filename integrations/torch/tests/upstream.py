"""Runs PyTorch's own `distributed_test` on ringway, and counts the outcomes.

The cases are PyTorch's, unchanged. Their ranks are forked instead of spawned, so that PyTorch is imported only once.
Those for "gloo" run as they are written, with RINGWAY_REPLACE_GLOO on.
"""

import argparse
import collections
import fnmatch
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from unittest import mock

# The cases for Gloo that fail, and why. One that passes is reported too, so that this list stays true.
EXCEPTIONS = dict.fromkeys(
    [
        "test_barrier_timeout_full_group",
        "test_barrier_timeout_group",
        "test_monitored_barrier_failure_order",
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_rank_0_timeout",
        "test_monitored_barrier_gloo_subgroup",
        "test_monitored_barrier_wait_all_ranks",
    ],
    "it expects the words of Gloo's error",
) | {"test_ddp_logging_data_cpu": "it expects Gloo's settings in DDP's log, which C++ takes only from Gloo's class"}

# How many cases pass with no GPU, by back end and number of ranks. PyTorch skips a case without failing it, so a run
# that passes fewer has lost cases.
PASSES = {("ringway", 4): 67, ("gloo", 4): 88, ("gloo", 8): 103, ("mpi", 4): 91, ("mpi", 8): 91}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, help="the cases of subgroups need 8 (default: 4)")
    parser.add_argument("--cases-of", default="ringway", metavar="NAME", help="run those meant for gloo or mpi instead")
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs of the cases' names")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(BACKEND=options.cases_of, WORLD_SIZE=str(options.ranks), TEMP_DIR=folder, OMP_NUM_THREADS="1")
        os.environ.update(RINGWAY_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        os.environ["RINGWAY_REPLACE_GLOO"] = str(options.cases_of == "gloo")
        cases = load(options.cases_of)
        names = unittest.defaultTestLoader.getTestCaseNames(cases)
        names = [name for name in names if any(fnmatch.fnmatch(name, one) for one in options.patterns)]
        runner = unittest.TextTestRunner(verbosity=2)
        least = PASSES.get((options.cases_of, options.ranks), 1) if options.patterns == ["*"] else 1
        exceptions = EXCEPTIONS if options.cases_of == "gloo" else {}
        return report(runner.run(unittest.TestSuite(map(cases, names))), names, least, exceptions)


def load(name):
    from torch.testing._internal.common_distributed import DistTestCases

    for feature in ("ddp", "subgroup", "plugin"):
        DistTestCases.backend_feature[feature].add("ringway")
    from torch.testing._internal.distributed import distributed_test

    # By now the cases have been chosen.
    distributed_test.BACKEND = "gloo" if name == "gloo" else "ringway"

    class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        def _test_accumulate_gradients_no_sync(self, *args, **named):
            """It makes its model only for the back ends that it knows by name. The group is ringway's all the same."""
            with mock.patch.object(distributed_test, "BACKEND", "gloo"):
                super()._test_accumulate_gradients_no_sync(*args, **named)

    return Cases


def report(result, names, least, exceptions):
    failed = {case._testMethodName for case, _ in result.failures + result.errors}
    skipped = {case._testMethodName: why for case, why in result.skipped}
    passed = set(names) - failed - skipped.keys()
    reasons = collections.Counter(re.sub(r"\d+|\{.*\}", "N", why) for why in skipped.values())
    for why, count in reasons.most_common():
        print(f"{count:4} skipped by PyTorch: {why}")
    for name in sorted(failed):
        print(f"{name}: {exceptions.get(name, 'FAILED')}")
    for name in sorted(passed & exceptions.keys()):
        print(f"{name}: PASSED, but is listed as an exception")
    surprises = len(failed - exceptions.keys()) + len(passed & exceptions.keys())
    excepted = len(failed & exceptions.keys())
    print(f"{len(passed)} passed, {surprises} failed, {excepted} failed as listed, {len(skipped)} skipped")
    if len(passed) < least:
        print(f"at least {least} should have passed")
    return 1 if surprises or len(passed) < least else 0


if __name__ == "__main__":
    sys.exit(main())
