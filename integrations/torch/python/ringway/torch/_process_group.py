"""The back end as a whole process group, which is all that Python can supply before PyTorch 2.14.

Its calls do not go through PyTorch's dispatcher.
"""

import functools
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ringway._plugin import NAME
from ringway.torch._errors import Error
from ringway.torch._member import Member
from ringway.torch._patching import Function, patch
from ringway.torch._profiling import is_profiling
from ringway.torch._tracing import is_tracing
from ringway.torch._world import World


class ProcessGroupRingway(Member, dist.ProcessGroup):
    _pytorch_class = dist.ProcessGroup
    supports_splitting = False

    def __init__(self, world: World, store: dist.Store, rank: int, ranks: list[int], options: Any) -> None:
        dist.ProcessGroup.__init__(self, rank, len(ranks))  # type: ignore[call-arg]
        _admit_to_gloo_only_functions()
        _keep_ddps_handles_alive()
        self._join(world, store, rank, ranks, options)
        self._store, self._group_name, self._description = store, "", ""
        self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, None)

    def getBackendName(self) -> str:
        """C++ asks this, and would cast the group to Gloo's class if it were told ``"gloo"``."""
        return NAME

    def name(self) -> str:
        return self._name

    _get_backend_name = name

    def getGroupName(self) -> str:
        return self._group_name

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> "ProcessGroupRingway":  # type: ignore[override]
        return self

    get_backend = _get_backend  # type: ignore[assignment]

    @staticmethod
    def _is_observed() -> bool:
        return is_profiling() or is_tracing()

    def _refuse_tracers(self) -> None:
        if is_tracing():
            raise Error(
                f"on PyTorch {torch.__version__} a tracer cannot see this call, and would leave it out of its graph\n"
                "  use PyTorch 2.14 or later, or the calls of torch.distributed._functional_collectives"
            )


@functools.cache
def _keep_ddps_handles_alive() -> None:
    """C++ would hold only its own half of a ``Work``, and wait for that for ever."""
    handles: weakref.WeakKeyDictionary[object, dist.Work] = weakref.WeakKeyDictionary()

    @patch(dist.Reducer, "_set_forward_pass_work_handle")
    def keep(original: Function, reducer: object, work: dist.Work, *args: Any) -> None:
        handles[reducer] = work
        original(reducer, work, *args)


@functools.cache
def _admit_to_gloo_only_functions() -> None:
    """``monitored_barrier`` and ``_set_pg_timeout`` serve only the back ends that they know."""
    internals: Any = distributed_c10d
    get_backend, set_timeout = internals.get_backend, internals._set_pg_timeout

    def ours(group: object) -> ProcessGroupRingway | None:
        group = dist.group.WORLD if group is None else group
        return group if isinstance(group, ProcessGroupRingway) else None

    # The program may hold `monitored_barrier` itself already, so what that calls is replaced.
    @functools.wraps(get_backend)
    def get_backend_for_barrier(group: object = None) -> Any:
        is_barrier = sys._getframe(1).f_code is internals.monitored_barrier.__code__
        return "gloo" if is_barrier and ours(group) is not None else get_backend(group)

    @functools.wraps(set_timeout)
    def set_any_timeout(timeout: Any, group: object = None) -> None:
        member = ours(group)
        if member is None:
            set_timeout(timeout, group)
        else:
            member.set_timeout(timeout)

    internals.get_backend, internals._set_pg_timeout = get_backend_for_barrier, set_any_timeout
