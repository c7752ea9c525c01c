"""Fills the gaps in PyTorch's support for a back end that is written in Python.

The patches are applied when a process first needs such a back end. None changes what another back end does.
"""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.utils import _pytree

from ringway.torch._backend import BackendRingway, NonMember, backends_of
from ringway.torch._handles import forward_methods
from ringway.torch._patching import Function, patch, patch_virtual

_WRITING_OPERATORS = """
    allreduce_ allreduce_coalesced_ broadcast_ reduce_ allgather_ _allgather_base_ allgather_coalesced_
    allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ gather_
    gather_into_tensor_ scatter_ alltoall_ alltoall_base_ recv_ recv_any_source_
"""
_LAZY_VIEW_KEYS = torch.DispatchKey.Conjugate, torch.DispatchKey.Negative
_library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]


@functools.cache
def apply() -> None:
    forward_methods()
    _keep_lazy_views()
    for name in ("name", "_get_backend_name"):
        patch(dist.ProcessGroup, name)(_name)
    patch(torch.nn.parallel.DistributedDataParallel, "_get_ddp_logging_data")(_ddp_logging_data)
    if torch.__version__ < "2.16":
        for name in ("gather_single", "gather_into_tensor"):
            patch_virtual(dist.ProcessGroup, name, _gather_single)
    patch(dist.ProcessGroup, "_register_backend")(_register_backend)
    patch_virtual(dist.ProcessGroup, "split_group", _split_group)
    patch(distributed_c10d, "_get_split_source")(_get_split_source)
    patch(distributed_c10d, "_create_shrunk_process_group")(_create_shrunk_group)
    patch(distributed_c10d, "_create_process_group_wrapper")(_create_debug_wrapper)
    if not hasattr(distributed_c10d, "_maybe_attach_flight_recorder"):
        patch(distributed_c10d, "_register_pg_in_world")(_register_with_flight_recorder)


def _keep_lazy_views() -> None:
    """The dispatcher would pass on a copy of a conjugate or negative view, and so lose what a call writes to it."""
    for name in _WRITING_OPERATORS.split():
        if hasattr(torch.ops.c10d, name):
            kernel = functools.partial(_dispatch_lazy_views, getattr(torch.ops.c10d, name).default)
            for key in _LAZY_VIEW_KEYS:
                _library.impl(name, kernel, key.name, with_keyset=True)


def _dispatch_lazy_views(operator: Any, keys: Any, *args: Any) -> Any:
    group = dist.ProcessGroup.unbox(next(one for one in args if isinstance(one, torch.ScriptObject)))
    device = next(one for one in _pytree.tree_leaves(args) if isinstance(one, torch.Tensor)).device
    if not isinstance(group._get_backend(device), BackendRingway):
        args = _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.resolve_conj().resolve_neg(), args)
    for key in _LAZY_VIEW_KEYS:
        keys = keys.remove(key)
    return operator.redispatch(keys, *args)


def _name(original: Function, group: dist.ProcessGroup) -> Any:
    """C++ knows a plugin only as ``"custom"``."""
    name = original(group)
    backend = _only_backend(group) if name == "custom" else None
    return name if backend is None else backend.name()


def _ddp_logging_data(original: Function, network: Any) -> Any:
    data = original(network)
    return {**data, "backend_name": network.process_group.name()} if data.get("backend_name") == "custom" else data


def _gather_single(original: Function, group: dist.ProcessGroup, output: Any, input: Any, opts: Any = None) -> Any:
    """C++ does not pass this call on to Python, so it is made as a gather."""
    opts = opts or dist.GatherOptions()
    if not isinstance(group._get_backend(input.device), BackendRingway):
        return original(output, input, opts)
    if group.rank() != opts.rootRank:
        return group.gather([], [input], opts)
    rows = output.view(-1) if output.is_contiguous() else output
    return group.gather([list(rows.tensor_split(group.size()))], [input], opts)


def _register_backend(
    original: Function, group: dist.ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None
) -> None:
    """A group holds one back end of each type, and C++ casts the one of Gloo's type to Gloo's class."""
    original(group, device, backend.backend_type if isinstance(backend, BackendRingway) else backend_type, backend)
    if backend is not None:
        held = dist.ProcessGroup._get_backend(group, device)
        if isinstance(held, BackendRingway) != isinstance(backend, BackendRingway):
            raise RuntimeError(f"a group cannot hold ringway and {held.name()} under one BackendType, {backend_type}")


def _split_group(original: Function, group: dist.ProcessGroup, *args: Any, **named: Any) -> Any:
    split = original(*args, **named)
    return None if split is None or any(isinstance(one, NonMember) for one in backends_of(split)) else split


def _get_split_source(original: Function, *args: Any, **named: Any) -> Any:
    """PyTorch would give NCCL our back end to split its communicator from."""
    source = original(*args, **named)
    return None if isinstance(source, BackendRingway) else source


def _create_shrunk_group(original: Function, backend: Any, ranks: list[int], metadata: Any, is_default: bool) -> Any:
    """PyTorch takes any back end of the CPU for Gloo, and gives it no other device."""
    group = original(backend, ranks, metadata, is_default)
    if isinstance(backend, BackendRingway):
        group._set_default_backend(backend.backend_type)
        for device, name in distributed_c10d.BackendConfig(metadata["backend_config"]).get_device_backend_map().items():
            if name == backend.name():
                group._register_backend(torch.device(device), backend.backend_type, backend)
        if is_default:
            backend.become_default(group)
    return group


def _create_debug_wrapper(original: Function, wrapped_pg: c10d.Backend, *args: Any, **named: Any) -> Any:
    """``TORCH_DISTRIBUTED_DEBUG=DETAIL`` compares calls over a further Gloo group. ringway always compares them."""
    return wrapped_pg if isinstance(wrapped_pg, BackendRingway) else original(wrapped_pg, *args, **named)


def _register_with_flight_recorder(original: Function, pg: dist.ProcessGroup, *args: Any, **named: Any) -> None:
    original(pg, *args, **named)
    entries = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE") or "0"
    # The hook would record the calls of another back end a second time.
    if entries.strip() != "0" and (backend := _only_backend(pg)) is not None:
        backend.recorder = c10d.FlightRecorderHook.attach(pg)


def _only_backend(group: dist.ProcessGroup) -> BackendRingway | None:
    """Our back end in a group that has no other."""
    backends = backends_of(group)
    return backends[0] if backends and all(isinstance(one, BackendRingway) for one in backends) else None
