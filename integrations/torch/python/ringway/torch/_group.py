"""The process group: its names, creation and shutdown. Its calls are in ``_calls``."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ringway._plugin import NAME
from ringway.torch._calls import Calls
from ringway.torch._channel import Channel
from ringway.torch._world import World


class ProcessGroupRingway(Calls, dist.ProcessGroup):  # type: ignore[misc]
    # PyTorch asks these of a device's back end, which is the group itself.
    supports_coalescing = False
    supports_splitting = False
    supports_shrinking = False
    supports_time_estimate = False

    def __init__(self, channel: Channel, store: dist.Store, rank: int, ranks: list[int], world: World | None) -> None:
        """``ranks`` are the members' global ones. The default group is given the world, which ends with it."""
        dist.ProcessGroup.__init__(self, rank, len(ranks))  # type: ignore[call-arg]
        self._channel, self._store, self._world = channel, store, world
        self._rank, self._size, self._ranks = rank, len(ranks), ranks
        self._name = self._description = ""
        try:
            self._backend: _Backend | None = _Backend(channel, rank, ranks)
        except TypeError:  # Before PyTorch 2.14, Python cannot make one.
            self._backend = None
        self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, self._backend)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> "ProcessGroupRingway":  # type: ignore[override]
        return self

    get_backend = _get_backend  # type: ignore[assignment]

    def layout_fingerprint(self) -> int:
        """Two runs with the same fingerprint, inputs and settings get the same bits."""
        return self._channel.group.layout_fingerprint()

    def set_timeout(self, timeout: timedelta) -> None:
        self._channel.group = self._channel.group.with_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self._channel.abort("the program called abort()")
        self.shutdown()

    def shutdown(self) -> None:
        (self._world or self._channel).close()


class _Backend(Calls, c10d.Backend):
    """The same calls, for the parts of PyTorch's C++ that go past a group to the back end of a device."""

    def __init__(self, channel: Channel, rank: int, ranks: list[int]) -> None:
        c10d.Backend.__init__(self, rank, len(ranks))
        self._channel, self._rank, self._size, self._ranks = channel, rank, len(ranks), ranks

    def getBackendName(self) -> str:
        return NAME
