"""``RINGWAY_REPLACE_GLOO``: every group that would be Gloo's is ringway's, and is still called ``"gloo"`` in Python.

A group's ``BackendType`` must never say so: C++ would cast the back end to Gloo's class, and crash.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from ringway._plugin import NAME, SWITCH
from ringway.torch import _backend, _patches
from ringway.torch._backend import BackendRingway
from ringway.torch._creation import create
from ringway.torch._member import options_of
from ringway.torch._patching import patch

_GLOO = "gloo"
_TYPES = dist.ProcessGroup.BackendType
_RealGloo: Any = getattr(c10d, "ProcessGroupGloo", None)
_internals: Any = distributed_c10d
_has_announced = False
# Before PyTorch 2.14, what the program calls the group that is being made.
_name: ContextVar[str] = ContextVar("name", default=NAME)


def apply() -> None:
    if _RealGloo is None:
        raise AttributeError("it was built without Gloo")
    if _backend.is_supported():
        _replace_backend()
    else:
        _replace_whole_groups()


class ProcessGroupGloo(BackendRingway):
    """Takes the place of PyTorch's class. A group that the program constructs is a job of its own."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Any = timedelta(minutes=30),
        enable_reconfigure: bool = False,
        *,
        options: Any = None,
    ) -> None:
        if isinstance(timeout, _RealGloo._Options):
            options = timeout
        _announce(rank)
        super().__init__(
            None, store, rank, list(range(size)), options or options_of(_GLOO, timeout), enable_reconfigure
        )


def _replace_backend() -> None:
    _patches.apply()
    for name in ("Device", "_Options", "create_device", "create_default_device"):
        setattr(ProcessGroupGloo, name, inspect.getattr_static(_RealGloo, name))
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and vars(module).get("ProcessGroupGloo") is _RealGloo:
            vars(module)["ProcessGroupGloo"] = ProcessGroupGloo

    def create_backend(request: Any, backend_options: object) -> Any:
        _announce(request.group_rank)
        return create(request, _GLOO, ProcessGroupGloo)

    devices = dist.Backend.backend_capability[_GLOO]
    dist.Backend.register_backend(_GLOO, create_backend, extended_api=True, devices=devices)

    # Programs that assemble a group name Gloo's type themselves.
    @patch(dist.ProcessGroup, "_set_default_backend")
    def set_default_backend(original: Callable[..., None], group: dist.ProcessGroup, backend_type: Any) -> None:
        original(group, _TYPES.CUSTOM if backend_type == _TYPES.GLOO else backend_type)

    @patch(_RealGloo, "__init__")
    def refuse_real_gloo(original: Callable[..., None], *args: Any, **named: Any) -> None:
        raise RuntimeError(f"{SWITCH} is on, but PyTorch {torch.__version__} is making a Gloo group past ringway")


def _replace_whole_groups() -> None:
    """Before PyTorch 2.14, ringway can take the place only of a group that has no other back end."""
    signature = inspect.signature(_internals._new_process_group_helper)
    backend_of, config_of = _internals._world.pg_map, _internals._world.pg_backend_config
    if "backend" not in signature.parameters:
        raise TypeError("_new_process_group_helper takes no back end")

    def create_group(request: Any, backend_options: object) -> Any:
        return create(request, _name.get())

    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "cuda"])

    @patch(distributed_c10d, "_new_process_group_helper")
    def new_group(original: Callable[..., Any], *args: Any, **named: Any) -> Any:
        call = signature.bind(*args, **named)
        backend = call.arguments["backend"]
        config = _internals.BackendConfig(backend)
        if set(config.get_device_backend_map().values()) != {_GLOO}:
            return original(*args, **named)
        _announce(call.arguments["group_rank"])
        call.arguments["backend"], token = NAME, _name.set(_GLOO)
        try:
            group, store = original(*call.args, **call.kwargs)
        finally:
            _name.reset(token)
        if group in backend_of:
            backend_of[group], config_of[group] = (backend, store), str(config)
        return group, store

    @patch(_RealGloo, "__init__")
    def stay_on_gloo(original: Callable[..., None], self: Any, store: Any, rank: int, *args: Any, **named: Any) -> None:
        _announce(rank)
        original(self, store, rank, *args, **named)


def _announce(rank: int | None) -> None:
    """A process speaks if it is rank 0 of the first group that it is in, so a job usually says this once."""
    global _has_announced
    if rank is None or _has_announced:
        return
    _has_announced = True
    text = f"ringway: {SWITCH} is on, so Gloo's groups run on ringway"
    if not _backend.is_supported():
        text += (
            f"; on PyTorch {torch.__version__}, a device map with another back end and a ProcessGroupGloo that the "
            "program constructs stay on Gloo"
        )
    if rank == 0:
        logging.getLogger(NAME).warning(text)
