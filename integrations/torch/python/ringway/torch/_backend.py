"""The back end of a device, which Python can supply from PyTorch 2.14 on. Its calls come through the dispatcher."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ringway.torch._member import options_of
from ringway.torch._reconfigure import Reconfigurable
from ringway.torch._world import World

_SHRINK_ABORT = 1


class BackendRingway(Reconfigurable, c10d.Backend):
    _pytorch_class = c10d.Backend
    supports_shrinking = True
    supports_splitting = True
    # The key under which a process group holds it.
    backend_type = dist.ProcessGroup.BackendType.CUSTOM
    # The hook that feeds the flight recorder, if PyTorch does not keep that itself.
    recorder: Any = None

    @classmethod
    def make(
        cls,
        world: World | None,
        store: dist.Store,
        rank: int,
        ranks: list[int],
        options: Any,
        backend_type: Any,
        enable_reconfigure: bool = False,
    ) -> "BackendRingway":
        """Goes past a subclass's constructor, which may take Gloo's arguments."""
        backend = cls.__new__(cls)
        backend.backend_type = backend_type
        BackendRingway.__init__(backend, world, store, rank, ranks, options, enable_reconfigure)
        return backend

    def __init__(
        self,
        world: World | None,
        store: dist.Store,
        rank: int,
        ranks: list[int],
        options: Any,
        enable_reconfigure: bool,
    ) -> None:
        """With no ``world``, the ranks form a job of their own, which ends with this back end."""
        self._waits_for_reconfigure = enable_reconfigure
        c10d.Backend.__init__(self, rank, len(ranks))
        self._join(world or World(), store, rank, ranks, options)
        if world is None:
            self._world.belong_to(self)
            self.end_world_at_shutdown()
            # Only a back end that has been in a group stays alive for as long as C++ holds it.
            dist.ProcessGroup(store, rank, len(ranks))._register_backend(torch.device("cpu"), self.backend_type, self)

    def getBackendName(self) -> str:
        return self._name

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> c10d.Backend:
        self._world.check_numbering(self._channel)
        if self._rank not in ranks:
            return NonMember(0, 1)
        members = [self._ranks[self._peer(one)] for one in ranks]
        world = self._world if self._world.is_shared else None
        return self._derive(world, store, ranks.index(self._rank), members, opts)

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> c10d.Backend:
        return self._derive(None, store, rank, list(range(size)), opts)

    def shrink(self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts: Any = None) -> c10d.Backend:
        """The new group keeps the links of this one, and needs nothing of the ranks that are left out."""
        self._world.check_numbering(self._channel)
        if shrink_flags & _SHRINK_ABORT:
            self._channel.give_up("the program called shrink_group with SHRINK_ABORT")
        excluded = set(ranks_to_exclude)
        members = [theirs for ours, theirs in enumerate(self._ranks) if ours not in excluded]
        rank, world = members.index(self._ranks[self._rank]), self._world
        if self._ends_world:
            world, members = world.successor(members), list(range(len(members)))
        options = options_of(self._name, (opts or self._options)._timeout)
        options.global_ranks_in_group = [] if self._ends_world else members
        backend = self.make(world, self._store, rank, members, options, self.backend_type)
        if self._ends_world:
            backend.end_world_at_shutdown()
        # Closing this group is to say nothing of the ranks that it has lost.
        self._channel.note_failure_known()
        return backend

    def become_default(self, group: dist.ProcessGroup) -> None:
        """For the result of ``shrink`` on the default group, once it is in ``group``."""
        self._world.make_current(group)

    def shutdown(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            recorder.remove()
        super().shutdown()

    def _derive(self, world: World | None, store: dist.Store, rank: int, ranks: list[int], opts: Any) -> c10d.Backend:
        options = options_of(self._name, opts._timeout)
        options.group_name, options.global_ranks_in_group = opts.group_name, ranks
        return self.make(world, store, rank, ranks, options, self.backend_type)


class NonMember(c10d.Backend):
    """What ``split`` gives a rank that is left out. PyTorch would crash on ``None``."""


def is_supported() -> bool:
    """Whether this PyTorch lets Python make a back end."""
    try:
        NonMember(0, 1)
    except TypeError:
        return False
    return True


def backends_of(group: Any) -> list[Any]:
    # A group that is written in Python may list devices for which it has no back end.
    with contextlib.suppress(RuntimeError):
        return [group._get_backend(device) for device in getattr(group, "_device_types", ())]
    return []
