"""RINGWAY_REPLACE_GLOO, and what installing the wheel does without it."""

import gc
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, IS_BACKEND, PATIENCE, register_fake_backend, run, threads, until
from ringway import _plugin
from ringway.torch import Error, busy, counters
from torch.nn.parallel import DistributedDataParallel

CPU = torch.device("cpu")
only_as_backend = pytest.mark.skipif(not IS_BACKEND, reason="needs PyTorch 2.14")


def python(program, *arguments, **variables):
    command, env = [sys.executable, program, *arguments], {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE, check=False)


def is_on_ringway():
    names = " ".join(threads())
    return "ringway" in names and "gloo" not in names


def what_python_is_told(rank):
    told = []
    for group in (dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")):
        network = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
        network(torch.full((1, 2), rank + 1.0)).sum().backward()
        told += [dist.get_backend(group), dist.get_backend_config(group), group.name(), group._get_backend_name()]
        told += [group._get_backend(CPU).name(), network.module.weight.grad.tolist()]
    return told, is_on_ringway()


@pytest.mark.parametrize("backend", ["gloo", "GLOO", "cpu:gloo", "cpu:gloo,cuda:gloo", "default"])
def test_a_group_runs_on_ringway_and_python_is_told_what_gloo_tells_it(backend):
    if backend == "default" and torch.accelerator.current_accelerator() is not None:
        pytest.skip("this build's default is that of its GPUs")

    def body(rank, start):
        # Other tests import this plugin, which before PyTorch 2.14 leaves Gloo's "cpu:gloo" group without a name.
        dist.Backend._plugins.pop("FAKE", None)
        start(None if backend == "default" else backend)
        return what_python_is_told(rank)

    ours, gloos = (run(2, body, None, switch=switch)[0] for switch in (True, False))
    assert ours == (gloos[0], True) and not gloos[1]


def test_a_map_with_another_back_end_is_replaced_if_it_can_be():
    def body(rank, start):
        register_fake_backend()
        start("cpu:gloo,cuda:fake")
        dist.all_reduce(tensor := torch.ones(1))
        return tensor.item(), is_on_ringway()

    assert run(2, body, None, switch=True) == [(2, IS_BACKEND)] * 2


@only_as_backend
@pytest.mark.parametrize("with_options", [False, True])
def test_a_group_that_the_program_assembles_runs_on_ringway_and_ends_with_its_last_owner(with_options, tmp_path):
    def body(rank, _start):
        store, kind = dist.FileStore(str(tmp_path / "store"), 2), dist.ProcessGroup.BackendType.GLOO
        limit = timedelta(seconds=PATIENCE)
        if with_options:
            limit = dist.ProcessGroupGloo._Options()
            limit._timeout, limit._threads = timedelta(seconds=PATIENCE), 2
        group, backend = dist.ProcessGroup(store, rank, 2), dist.ProcessGroupGloo(store, rank, 2, limit)
        assert backend.options._timeout.seconds == PATIENCE
        backend.allreduce(tensor := torch.ones(1)).wait()
        backend.broadcast(tensor, 0).wait()
        backend.barrier().wait()
        group._set_default_backend(kind)
        backend._set_sequence_number_for_group()
        group._register_backend(CPU, kind, backend)
        del backend
        gc.collect()
        assert isinstance(group._get_backend(CPU), dist.ProcessGroupGloo) and group.name() == "gloo"
        network = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        network(tensor * rank).sum().backward()
        assert network.module.weight.grad == 1 and is_on_ringway()
        del network, group
        gc.collect()
        until(lambda: not is_on_ringway())

    run(2, body, None, switch=True, env={"RINGWAY_IFNAME": "lo"})


def test_abort_lets_the_others_complete_what_this_rank_has_completed():
    has_aborted = FORK.Event()

    def body(rank):
        group = dist.new_group()
        dist.broadcast(tensor := torch.tensor(rank + 7), 0, group)
        assert rank == 0 or has_aborted.wait(PATIENCE)
        dist.broadcast(tensor, 0, group)
        if rank == 0:
            group.abort()
            has_aborted.set()
        dist.barrier()
        return tensor.item()

    assert run(2, body, "gloo", switch=True) == [7, 7]


def test_a_destroyed_group_works_for_as_long_as_the_program_holds_it():
    def body(rank):
        network, group = DistributedDataParallel(torch.nn.BatchNorm1d(1)), dist.new_group()
        dist.destroy_process_group()
        network(torch.ones(2, 1)).sum().backward()
        del network
        gc.collect()
        group.allreduce([tensor := torch.ones(1)]).wait()
        assert tensor == 2 and is_on_ringway()
        del group
        until(lambda: not is_on_ringway())

    run(2, body, "gloo", switch=True)


def test_the_input_of_a_started_reduce_scatter_may_be_reused():
    has_reused = FORK.Event()

    def body(rank):
        assert rank == 0 or has_reused.wait(PATIENCE)
        work = dist.reduce_scatter_tensor(own := torch.empty(1), whole := torch.ones(2), async_op=True)
        whole.zero_()
        has_reused.set()
        work.wait()
        return own.item()

    assert run(2, body, "gloo", switch=True) == [2, 2]


def test_a_lazy_group_does_not_wait_for_its_members():
    def body(rank):
        if rank == 1:
            dist.barrier()
        group = dist.new_group()
        if rank == 0:
            dist.barrier()
        dist.barrier(group)

    run(2, body, "gloo", switch=True, env={"TORCH_GLOO_LAZY_INIT": "1"})


@pytest.mark.skipif("TEST_SLOW" not in os.environ, reason="takes 40 s; set TEST_SLOW")
def test_a_rank_may_pause_for_as_long_as_gloo_allows():
    def body(rank):
        dist.all_gather_object(pids := [None, None], os.getpid())
        if rank == 0:
            os.kill(pids[1], signal.SIGSTOP)
            time.sleep(40)
            os.kill(pids[1], signal.SIGCONT)
        dist.all_reduce(tensor := torch.ones(1))
        return tensor.item()

    assert run(2, body, "gloo", switch=True) == [2, 2]


def test_busy_keeps_the_others_waiting_past_their_timeout_and_does_nothing_on_gloo():
    def body(rank):
        group = dist.new_group()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
        with busy("building datasets"):
            dist.barrier()
            time.sleep(2 * rank)
            work = dist.barrier(group, async_op=True)
        work.wait()

    run(2, body, "gloo", switch=True)

    def on_gloo(rank):
        with busy("nothing"), pytest.raises(Error, match="does not run on ringway"):
            counters()

    run(1, on_gloo, "gloo")


SPAWNING = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
from pathlib import Path

def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dist.all_reduce(tensor := torch.ones(1), group=dist.new_group())
    threads = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    sys.stdout.write(f"sum {int(tensor)} {'ringway' in threads} {'gloo' in threads} {'torch._dynamo' in sys.modules};")
    dist.destroy_process_group()

if __name__ == "__main__":
    mp.spawn(main, (sys.argv[1],), nprocs=2)
"""


def test_the_switch_reaches_child_processes_says_so_once_and_leaves_the_compiler_alone(tmp_path):
    (program := tmp_path / "program.py").write_text(SPAWNING)
    ended = python(program, tmp_path / "store", RINGWAY_REPLACE_GLOO=' "True" ')
    assert ended.stdout.count("sum 2 True False False") == 2, ended.stdout + ended.stderr
    [line] = [line for line in ended.stderr.splitlines() if "ringway" in line.lower()]
    assert "RINGWAY_REPLACE_GLOO is on" in line and ("stay on Gloo" in line) != IS_BACKEND


def test_a_value_that_means_nothing_is_an_error():
    ended = python("-c", "import torch", RINGWAY_REPLACE_GLOO="2")
    assert ended.returncode and "RINGWAY_REPLACE_GLOO is '2', but must be one of 1, true" in ended.stderr


def test_a_release_whose_internals_do_not_fit_is_refused():
    def body(rank, _start):
        delattr(dist.distributed_c10d, "_create_process_group_wrapper" if IS_BACKEND else "_new_process_group_helper")
        with pytest.raises(RuntimeError, match=r"cannot replace Gloo in PyTorch 2\.\d+.*process_group"):
            _plugin.replace_gloo()

    run(1, body, None)


def test_without_the_switch_the_wheel_changes_nothing():
    program = """
import sys, torch, torch.distributed as dist
for backend in ("cpu:gloo", "gloo", "cpu:gloo,cuda:gloo"):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    print(dist.group.WORLD.name(), dist.group.WORLD._get_sequence_number_for_group(), dist.get_backend_config())
    dist.destroy_process_group()
print(dist.Backend.default_device_backend_map, "ringway.torch" in sys.modules, "ringway._native" in sys.modules)
"""
    installed, ignored = (python("-c", program, TORCH_DEVICE_BACKEND_AUTOLOAD=value) for value in "10")
    assert installed.returncode == 0 and installed.stdout == ignored.stdout, installed.stderr
