"""`reconfigure` and `shrink_group`, and the port that a process's groups share."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import ringway.torch
import torch
import torch.distributed as dist
from ranks import FORK, IS_BACKEND, PATIENCE, run, same, threads, until

pytestmark = pytest.mark.skipif(not IS_BACKEND, reason="PyTorch has these from 2.14 on")
# Real Gloo is there to show that the tests ask for what it does.
RECONFIGURING = pytest.mark.parametrize(("backend", "switch"), [("ringway", False), ("gloo", True), ("gloo", False)])
OURS = pytest.mark.parametrize(("backend", "switch"), [("ringway", False), ("gloo", True)])


class Coordinator:
    """Stands for the program's own service, through which the processes exchange their handles."""

    def __init__(self, folder):
        self.path = str(folder / "store")

    def start(self, backend, me):
        self.me, self.store = me, dist.FileStore(self.path, -1)
        store, timeout = dist.PrefixStore("torch", self.store), timedelta(seconds=PATIENCE)
        dist.init_process_group(backend, store=store, rank=me, world_size=9, timeout=timeout, enable_reconfigure=True)

    def handles(self, epoch, members):
        self.store.set(f"{epoch}/{self.me}", dist._get_reconfigure_handle())
        return [self.store.get(f"{epoch}/{one}").decode() for one in members]

    def reconfigure(self, epoch, members):
        dist._reconfigure(epoch, self.handles(epoch, members)).wait()
        assert (dist.get_rank(), dist.get_world_size()) == (members.index(self.me), len(members))
        assert total(self.me) == sum(members)


def total(number, group=None):
    tensor = torch.tensor([number])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def listening_ports():
    own = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    rows = [row.split() for row in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    return {row[1].split(":")[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@RECONFIGURING
def test_a_group_loses_rank_0_and_takes_a_replacement(tmp_path, backend, switch):
    coordinator = Coordinator(tmp_path)

    def body(me, _):
        coordinator.start(backend, me)
        assert dist._supports_reconfigure()
        if me < 3:
            coordinator.reconfigure(1, [0, 1, 2])
            coordinator.handles("done", [0, 1, 2])
            if me == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(RuntimeError):
                total(me)
            coordinator.reconfigure(2, [2, 1])
        coordinator.reconfigure(3, [3, 1, 2])
        coordinator.reconfigure(4 + me, [me])

    run(4, body, None, dying=[0], switch=switch)


@RECONFIGURING
def test_ddp_divides_by_the_new_size(tmp_path, backend, switch):
    coordinator = Coordinator(tmp_path)

    def body(me, _):
        coordinator.start(backend, me)
        for epoch, members in [(0, [0, 1, 2]), (1, [2, 1]) if me else (2, [0])]:
            coordinator.reconfigure(epoch, members)
            model = torch.nn.Linear(1, 1, bias=False)
            parallel = torch.nn.parallel.DistributedDataParallel(model)
            parallel(torch.tensor([[6.0 * me]])).backward()
            same(model.weight.grad, torch.tensor([[6.0 * sum(members) / len(members)]]))

    run(3, body, None, switch=switch)


@OURS
def test_a_failed_reconfigure_or_an_abort_leaves_the_group_fit_for_the_next(tmp_path, backend, switch):
    coordinator = Coordinator(tmp_path)

    def body(me, _):
        coordinator.start(backend, me)
        with pytest.raises(RuntimeError, match="until `reconfigure` is called"):
            total(me)
        handles = coordinator.handles(0, [0, 1])
        with pytest.raises(ringway.torch.Error, match="not a handle"):
            dist._reconfigure(0, [*handles, "node7:29500"])
        with pytest.raises(ringway.torch.Error, match="another epoch"):
            dist._reconfigure(me, handles, timeout=timedelta(seconds=0.2))
        dist._reconfigure(2, set(handles)).wait()
        assert dist.get_rank() == sorted(handles).index(handles[me])

        group = dist.group.WORLD._get_backend(torch.device("cpu"))
        if me == 0:
            never = dist.all_reduce(torch.ones(1), async_op=True)
            group.abort()
            with pytest.raises(RuntimeError, match="abort"):
                never.wait()
        until(lambda: group.get_error() != torch._C._distributed_c10d.ErrorType.SUCCESS)
        coordinator.reconfigure(3, [0, 1])
        assert group.get_error() == torch._C._distributed_c10d.ErrorType.SUCCESS
        assert total(me, dist.new_group([0, 1])) == 1

    run(2, body, None, switch=switch)


def test_a_stopped_rank_holds_up_no_reconfigure_and_epochs_leave_nothing_behind(tmp_path):
    coordinator, pid = Coordinator(tmp_path), FORK.Value("i", 0)

    def body(me, _):
        coordinator.start("ringway", me)
        if me == 2:
            pid.value = os.getpid()
        coordinator.reconfigure(0, [0, 1, 2])
        coordinator.handles("done", [0, 1, 2])
        if me == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        stuck = dist.all_reduce(torch.ones(1), async_op=True)
        for epoch in range(1, 30):
            coordinator.reconfigure(epoch, [0, 1])
        with pytest.raises(RuntimeError, match="reconfigured"):
            stuck.wait()
        until(lambda: sum(name.startswith("ringway-prog") for name in threads()) == 1)
        assert len(listening_ports()) == 1
        coordinator.handles("end", [0, 1])
        if me == 0:
            os.kill(pid.value, signal.SIGKILL)

    run(3, body, None, dying=[2])


@OURS
def test_the_default_group_shrinks_twice_and_makes_subgroups(backend, switch):
    def body(rank):
        pair = dist.new_group([2, 3])
        dist.monitored_barrier() if switch else dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError):
            total(rank)
        if rank > 1:
            assert rank == 4 or total(rank, pair) == 5
        dist.shrink_group([1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        assert (dist.get_rank(), dist.get_world_size(), total(rank)) == (max(rank - 1, 0), 4, 9)
        last = dist.new_group([2, 3])
        assert rank < 3 or total(rank, last) == 7
        dist.barrier()
        if rank != 4:
            dist.shrink_group([3])
            assert (dist.get_world_size(), total(rank), dist.get_backend()) == (3, 5, backend)

    run(5, body, backend, dying=[1], switch=switch)


@pytest.mark.parametrize("way", ["reconfigure", "shrink_group"])
def test_a_watchdog_ends_a_blocking_call_that_waits_for_a_hung_rank(tmp_path, way):
    coordinator = Coordinator(tmp_path)

    def body(me, _):
        coordinator.start("ringway", me)
        coordinator.reconfigure(0, [0, 1, 2])
        if me < 2:
            with ThreadPoolExecutor() as pool:
                before = ringway.torch.counters().calls
                blocked = pool.submit(total, me)
                until(lambda: ringway.torch.counters().calls > before)
                coordinator.handles("blocked", [0, 1])
                if way == "reconfigure":
                    coordinator.reconfigure(1, [0, 1])
                else:
                    dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
                assert blocked.exception(PATIENCE / 2).kind == "Aborted"
            assert total(me) == 1
        coordinator.store.set(f"end/{me}", "")
        coordinator.store.wait(["end/0", "end/1"])

    run(3, body, None, patience=PATIENCE / 2)


def test_a_subgroup_shrinks_and_its_world_goes_on():
    def body(rank):
        group = dist.new_group([0, 1, 2])
        if rank < 2:
            assert total(rank + 1, dist.shrink_group([2], group)) == 3
        assert total(rank) == 6

    run(4, body)


def test_groups_in_any_order_share_one_port():
    def body(rank):
        before = listening_ports()
        lists = [[0, 1], [1, 2], [0, 1, 2]]
        groups = [dist.new_group(ranks, backend="ringway") for ranks in lists]
        assert all(total(rank, group) == sum(ranks) for group, ranks in zip(groups, lists) if rank in ranks)
        assert len(listening_ports() - before) == 1
        assert sum(name.startswith("ringway-control") for name in threads()) == 1

    run(3, body, "gloo")
