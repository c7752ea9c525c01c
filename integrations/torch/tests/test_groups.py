"""Making groups, beside other back ends too, and ending them."""

import gc
import inspect
import itertools
import os
import signal
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, IS_BACKEND, PATIENCE, bytes_sent, requests_of, run, same, threads, values
from ringway.torch import Error, layout_fingerprint
from torch._C import _distributed_c10d as c10d

COMMAND = Path(sys.executable).with_name("ringway")


def total(rank, group=None):
    dist.all_reduce(tensor := torch.tensor(rank), group=group)
    return tensor.item()


def listeners():
    """The addresses of this process's listening sockets, in the kernel's notation."""
    ours = {os.readlink(fd)[8:-1] for fd in Path("/proc/self/fd").iterdir() if fd.is_socket()}
    rows = [row.split() for table in ("tcp", "tcp6") for row in Path("/proc/net", table).read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and row[9] in ours}


def launch(ranks, program):
    command = [COMMAND, "run", "--keep-going", "--ranks", str(ranks), "--", sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)


@pytest.mark.parametrize("default", ["ringway", "gloo"])
def test_groups_share_one_set_of_links(default):
    def body(rank):
        everyone = dist.new_group(backend="ringway")
        assert total(rank, everyone) == 6
        before = listeners(), bytes_sent(everyone)
        halves = [dist.new_group(ranks, backend="ringway") for ranks in ([0, 2], [1, 3])]
        assert total(rank, halves[rank % 2]) == [2, 4][rank % 2]
        assert listeners() == before[0] and bytes_sent(everyone) > before[1]
        dist.destroy_process_group(everyone)
        assert total(rank, dist.new_group(backend="ringway")) == total(rank) == 6
        assert listeners() == before[0]

    run(4, body, default)


def test_groups_beside_gloo_need_only_their_members_and_name_global_ranks():
    def body(rank):
        halves = [dist.new_group(ranks, backend="ringway") for ranks in ([0, 2], [1, 3])]
        assert total(rank, halves[rank % 2]) == [2, 4][rank % 2]
        dist.barrier()
        if rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank != 1:
            return total(rank, halves[0])
        with pytest.raises(Error, match="the one at fault is PyTorch's rank 3") as failure:
            total(rank, halves[1])
        return failure.value.kind, failure.value.rank

    assert run(4, body, "gloo", dying=[3]) == [2, ("RankLost", 3), 2, None]


def test_new_group_waits_for_its_members_and_names_one_that_never_comes():
    has_come = FORK.Event()

    def body(rank):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
            time.sleep(0.2)
            has_come.set()
        else:
            dist.send(torch.empty(1), 1)
        dist.new_group()
        assert has_come.is_set()
        if rank == 0:
            with pytest.raises(Error, match="(?s)members of a new group.*rank 1") as failure:
                dist.new_group(timeout=timedelta(milliseconds=200))
            assert failure.value.kind == "Timeout"
        dist.barrier()

    run(2, body)


@pytest.mark.parametrize("switch", [False, True])
def test_a_thousand_groups_leave_nothing_behind(switch):
    def holdings(groups):
        for _ in range(groups):
            group = dist.new_group()
            dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
            dist.destroy_process_group(group)
        del group
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count("memfd")
        # PyTorch keeps an empty list for each group, on any back end.
        objects = len(gc.get_objects()) - len(dist.distributed_c10d._world.tags_to_pg)
        return len(threads()), len(os.listdir("/proc/self/fd")), maps, objects

    def body(rank):
        before, after = holdings(10), holdings(1000)
        # The last group's threads may still be exiting.
        assert all(now < then + slack for then, now, slack in zip(before, after, (5, 5, 5, 100))), (before, after)

    run(2, body, "gloo" if switch else "ringway", switch=switch)


@pytest.mark.parametrize("switch", [False, True])
def test_members_join_the_split_that_pytorch_makes_the_other_ranks_wait_in(switch):
    """A barrier stands for NCCL's split, which needs every rank of the default group."""
    meeting, splits = FORK.Barrier(3), []

    def split(_, device):
        meeting.wait(PATIENCE / 4)
        splits.append(str(device))

    def body(rank):
        source = dist.distributed_c10d._get_default_group()
        source.bound_device_id = torch.device("cuda:0")
        # PyTorch passes a split's source on only if it is a back end.
        backend = c10d.Backend(rank, 3) if IS_BACKEND else source
        type(backend).perform_nocolor_split = split
        dist.distributed_c10d._get_split_source = lambda _: backend
        evens = dist.new_group([0, 2], backend="gloo" if switch else "ringway")
        whole = dist.new_group(backend="ringway")
        dist.new_group([0, 1], backend="ringway", use_local_synchronization=True)
        return splits, total(rank, whole), rank == 1 or total(rank, evens)

    results = run(3, body, switch=switch)
    assert [result[0] for result in results] == [["cuda:0"]] * 3
    assert results[0] == results[2] and results[0][1] == results[1][1]


def test_gloo_works_beside_a_ringway_default():
    assert run(2, lambda rank: total(rank, dist.new_group(backend="gloo")) + total(rank)) == [2, 2]


def test_a_job_that_meets_on_loopback_stays_there():
    def body(rank):
        return {address.split(":")[0] for address in listeners()}

    loopback = {"0100007F", "00000000000000000000000001000000"}
    found = run(2, body)[1]
    assert found and found <= loopback


@pytest.mark.parametrize("default", ["ringway", "gloo"])
def test_destroying_the_default_group_frees_the_links_and_it_can_be_made_again(default, tmp_path):
    def body(rank, _start):
        for attempt in range(2):
            dist.init_process_group(default, f"file://{tmp_path}/{attempt}", rank=rank, world_size=2)
            assert total(rank, dist.new_group(backend="ringway")) == 1
            assert listeners()
            dist.destroy_process_group()
            assert not listeners()

    run(2, body, None, env={"RINGWAY_IFNAME": "lo"})


@pytest.mark.skipif(IS_BACKEND, reason="only a whole process group drops the others")
@pytest.mark.parametrize("devices", ["cpu:ringway,cuda:nccl", "cpu:gloo,cuda:ringway"])
def test_a_device_map_that_would_drop_a_back_end_is_refused(devices):
    def body(rank, start):
        with pytest.raises(ValueError, match=r'(?s)would drop (nccl|gloo).*new_group\(backend="ringway"\)'):
            start(devices)

    run(1, body, None)


def test_a_device_map_of_ringway_alone_works():
    assert run(2, total, "cpu:ringway") == [1, 1]


def test_a_bad_setting_is_an_exception_on_every_rank():
    def body(rank, start):
        if rank == 1:
            os.environ["RINGWAY_ALGO"] = "quickest"
        with pytest.raises(Error, match="RINGWAY_ALGO") as failure:
            start("ringway")
        return failure.value.kind

    assert run(2, body, None) == ["Config"] * 2


def test_a_forked_child_leaves_the_group_alone():
    def body(rank):
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        return [total(int(batch) + rank) for batch in loader]

    assert run(2, body) == [[1, 3, 5, 7]] * 2


def test_a_program_ends_cleanly_after_a_fork_and_with_futures_left():
    ended = launch(
        2,
        """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("ringway")
never = dist.irecv(torch.empty(1), 1 - dist.get_rank()).get_future()
if os.fork() == 0:
    sys.exit()
_, status = os.wait()
dist.all_reduce(one := torch.ones(1), async_op=True).get_future().wait()
print("sum", int(one), "child", status)
""",
    )
    assert ended.stdout.count("sum 2 child 0") == 2, ended.stderr
    assert ended.returncode == 0 and "SIG" not in ended.stderr and "Traceback" not in ended.stderr, ended.stderr


def test_deferred_calls_take_place_before_a_program_ends_and_not_in_its_child():
    ended = launch(
        2,
        """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("ringway")
rank, tensor = dist.get_rank(), torch.ones(4, 2)[:, 0]
if rank == 1:
    dist.recv(torch.empty(1), 0)
works = [dist.all_reduce(tensor, async_op=True) for _ in range(10)]
if rank == 0:
    if os.fork() == 0:
        try:
            works[-1].wait()
        except dist.DistBackendError as error:
            print("child", error.kind)
        sys.exit()
    os.wait()
    dist.send(torch.empty(1), 1)
else:
    works[-1].wait()
    print("sum", int(tensor[0]))
""",
    )
    assert "sum 1024" in ended.stdout and "child Closed" in ended.stdout, ended.stdout + ended.stderr
    assert ended.returncode == 0 and "SIG" not in ended.stderr and "Traceback" not in ended.stderr, ended.stderr


def test_a_further_default_group_leaves_the_first_alone(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        make = dist.distributed_c10d._new_process_group_helper
        apart, _ = make(2, rank, [], "ringway", store, group_name="apart", timeout=timedelta(seconds=PATIENCE))
        apart.allreduce([tensor := torch.ones(1)]).wait()
        apart.shutdown()
        dist.distributed_c10d._world.pg_map.pop(apart)
        return tensor.item(), total(rank)

    assert run(2, body, env={"RINGWAY_IFNAME": "lo"}) == [(2, 1)] * 2


def test_a_program_needs_no_import_and_its_exception_reaches_the_others():
    ended = launch(
        2,
        """
import sys, torch, torch.distributed as dist
assert "ringway._native" not in sys.modules
dist.init_process_group("ringway")
dist.all_reduce(one := torch.ones(1), async_op=True).get_future().wait()
print("sum", int(one))
if dist.get_rank() == 1:
    dist.recv(one, 0)
    raise ValueError("the loss is NaN")
dist.send(one, 1)
dist.barrier()
""",
    )
    assert ended.stdout.count("sum 2") == 2, ended.stderr
    assert "ringway.torch.Error: barrier #2 failed: rank 1 (" in ended.stderr
    assert "aborted the group: ValueError: the loss is NaN" in ended.stderr


def test_data_that_has_arrived_completes_its_call_after_its_sender_has_died():
    def body(rank):
        side, tensor = dist.new_group(), values(rank, 1000)
        dist.barrier()
        dist.barrier(side)
        if rank == 0:
            with pytest.raises(Error, match="rank 1"):
                dist.recv(torch.empty(1), 1, side)
        dist.broadcast(tensor, 1)
        if rank == 1:
            os._exit(0)
        same(tensor, values(1, 1000))

    run(3, body, dying=[1])


def test_the_members_of_a_group_share_its_layout_fingerprint():
    def body(rank):
        pair = dist.new_group([0, 2])
        return layout_fingerprint(), rank == 1 or layout_fingerprint(pair)

    worlds, pairs = zip(*run(3, body), strict=True)
    assert len(set(worlds)) == 1 and pairs[0] == pairs[2] != worlds[0]


def sum_rows_and_columns_until_rank_4_is_killed(rank):
    row = [dist.new_group(ranks) for ranks in ([0, 1, 2], [3, 4, 5])][rank // 3]
    column = [dist.new_group(ranks) for ranks in ([0, 3], [1, 4], [2, 5])][rank % 3]
    for step in itertools.count():
        if (rank, step) == (4, 5):
            os.kill(os.getpid(), signal.SIGKILL)
        for group in (row, column):
            dist.all_reduce(torch.ones(10), group=group)


def test_all_name_the_first_death_when_ranks_leave_without_closing():
    reports = FORK.SimpleQueue()

    def body(rank):
        with pytest.raises(Error) as failure:
            sum_rows_and_columns_until_rank_4_is_killed(rank)
        reports.put((rank, failure.value.kind, failure.value.rank, str(failure.value)))
        os._exit(1)

    run(6, body, dying=range(6))
    found = sorted(reports.get() for _ in range(5))
    assert [report[1:3] for report in found] == [("RankLost", 4)] * 5, found


def test_all_name_the_first_death_when_ranks_end_with_their_exceptions():
    ended = launch(
        6,
        f"""
import itertools, os, signal, torch, torch.distributed as dist
{inspect.getsource(sum_rows_and_columns_until_rank_4_is_killed)}
dist.init_process_group("ringway")
try:
    sum_rows_and_columns_until_rank_4_is_killed(rank := dist.get_rank())
except dist.DistBackendError as error:
    print(f"rank {{rank}} blames {{error.rank}} for {{error.kind}}")
    raise
""",
    )
    for rank in (0, 1, 2, 3, 5):
        assert f"rank {rank} blames 4 for RankLost" in ended.stdout, ended.stdout + ended.stderr


@pytest.mark.parametrize("command", [[COMMAND], [sys.executable, "-m", "ringway"]])
def test_the_wheel_brings_the_command(command):
    bench = [*command, "bench", "--ranks", "2", "-b", "8", "-e", "8", "-n", "1"]
    assert "float" in subprocess.run(bench, capture_output=True, text=True, timeout=PATIENCE, check=True).stdout
    assert subprocess.run([*command, "nonsense"], capture_output=True, timeout=PATIENCE, check=False).returncode == 2


@pytest.mark.parametrize("told", [False, True])
def test_closing_warns_of_a_death_only_if_no_call_has(told):
    def body(rank):
        idle, used = dist.new_group(), dist.new_group()
        dist.barrier()
        if rank == 1:
            dist.recv(torch.empty(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        # It is never waited for, and only shows when the death is known.
        [watch] = requests_of(dist.irecv(torch.empty(1), 1, idle))
        dist.send(torch.empty(1), 1)
        watch.operation.wait()
        if told:
            with pytest.raises(Error, match="rank 1"):
                dist.barrier(used)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            dist.destroy_process_group()
        return sum("rank 1" in str(one.message) for one in caught)

    assert run(2, body, dying=[1]) == [0 if told else 1, None]
