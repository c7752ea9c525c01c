"""torchft's lighthouse and two replicas. Replica 1 is killed, replica 0 trains alone, and replica 1 comes back.

Each of the launcher's two processes runs a replica as its child. Both replicas have the same samples, so the weights do
not depend on the step at which replica 1 is back. A further tensor shows who took part in each step.
"""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from record import record, weights_of
from torchft import Manager, Optimizer
from torchft.coordination import LighthouseServer

REPLICA = int(os.environ["RANK"])
TIMEOUT = timedelta(seconds=60)
KILLED_AT, BACK_AT, STEPS = 5, 10, 20


def main(make_group):
    if "TORCHFT_LIGHTHOUSE" in os.environ:
        return train(make_group())
    if REPLICA == 0:
        lighthouse = LighthouseServer("127.0.0.1:29510", 1, join_timeout_ms=60_000, heartbeat_timeout_ms=2000)
    environment = {**os.environ, "TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510"}
    for status in [0] if REPLICA == 0 else [-signal.SIGKILL, 0]:
        assert subprocess.run([sys.executable, *sys.argv], env=environment, check=False).returncode == status
        await_file("alone")
    Path(f"done{REPLICA}").touch()
    if REPLICA == 0:
        await_file("done1")
        lighthouse.shutdown()


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.01)


def train(group):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 2)
    initial, is_back = weights_of(model), Path("alone").exists()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        group,
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=1,
        use_async_quorum=False,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"replica{REPLICA}",
        hostname="127.0.0.1",
    )
    optimizer = Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.1))
    # The lighthouse waits for a replica once it has had its first heartbeat.
    time.sleep(1)
    Path("back" if is_back else f"ready{REPLICA}").touch()
    await_file(f"ready{1 - REPLICA}")
    averages = {}
    while manager.current_step() < STEPS:
        if manager.current_step() == BACK_AT:
            Path("alone").touch()
            await_file("back")
        optimizer.zero_grad()
        step = manager.current_step()
        if (REPLICA, step, is_back) == (1, KILLED_AT, False):
            os.kill(os.getpid(), signal.SIGKILL)
        samples = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
        model(samples).square().mean().backward()
        own = torch.tensor([1.0 + REPLICA])
        for work in [manager.allreduce(tensor) for tensor in (own, *(one.grad for one in model.parameters()))]:
            work.wait()
        optimizer.step()
        if manager.current_step() > step:
            averages[step] = own.item()
    if REPLICA == 0:
        assert [averages[step] for step in (KILLED_AT - 1, KILLED_AT, BACK_AT - 1)] == [1.5, 1.0, 1.0], averages
    shared = {"last": averages[STEPS - 1]}
    assert shared == {"last": 1.5}, averages
    record("replicas", REPLICA, shared=shared, own=REPLICA, initial=initial, weights=weights_of(model))
    manager.shutdown(wait=False)
