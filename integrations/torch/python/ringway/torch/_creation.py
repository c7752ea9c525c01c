"""Making a group, when PyTorch asks for one."""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.distributed_c10d import BackendConfig

from ringway._plugin import NAME
from ringway.torch import _backend, _patches
from ringway.torch._backend import BackendRingway
from ringway.torch._member import Member, options_of
from ringway.torch._process_group import ProcessGroupRingway
from ringway.torch._world import World


def create(request: Any, name: str, backend_class: type[BackendRingway] = BackendRingway) -> Member:
    """``request`` is what PyTorch gives a plugin, and ``name`` is what the program calls the back end."""
    is_default = not request.global_ranks_in_group
    ranks = list(request.global_ranks_in_group or range(request.group_size))
    options = options_of(name, request.timeout)
    _join_split_of_non_members(ranks)
    member: Member
    if _backend.is_supported():
        _patches.apply()
        options.group_name, options.global_ranks_in_group = request.group_id, request.global_ranks_in_group
        world = _world_for(is_default, request.process_group)
        store, rank, is_elastic = request.store, request.group_rank, request.enable_reconfigure
        member = backend_class.make(world, store, rank, ranks, options, _free_backend_type(), is_elastic)
    else:
        _refuse_shared_device_map()
        world = _world_for(is_default, None)
        member = ProcessGroupRingway(world, request.store, request.group_rank, ranks, options)
        if is_default:
            world.belong_to(member)
    if is_default:
        member.end_world_at_shutdown()
    return member


def _world_for(is_default: bool, group: dist.ProcessGroup | None) -> World:
    """``group`` is the one that is being made, if it exists yet."""
    if not is_default:
        return World.of(dist.group.WORLD)
    if not dist.is_initialized():
        return World.of(group)
    # Some programs make a further default group, of other processes, with PyTorch's private functions.
    world = World()
    if group is not None:
        world.belong_to(group)
    return world


def _free_backend_type() -> Any:
    """A group holds one back end of each type, so beside another plugin ringway borrows a type that C++ never casts."""
    types = dist.ProcessGroup.BackendType
    ours = {NAME, "gloo"}
    taken = [
        dist.Backend.backend_type_map.get(name, types.CUSTOM) for name in _device_map().values() if name not in ours
    ]
    return next(one for one in (types.CUSTOM, types.UCC, types.MPI) if one not in taken)


def _refuse_shared_device_map() -> None:
    """A process group that is written in Python replaces the whole group, with the back ends of other devices."""
    devices = _device_map()
    others = {device: name for device, name in devices.items() if name != NAME}
    if others:
        asked = ",".join(f"{device}:{name}" for device, name in devices.items())
        other = next(iter(others.values()))
        raise ValueError(
            f'on PyTorch {torch.__version__} the back end "{asked}" would send every tensor through ringway, '
            f"and would drop {other}\n"
            "  use PyTorch 2.14 or later, or give each its own group:\n"
            f'    dist.init_process_group("{other}")\n'
            f'    group = dist.new_group(backend="{NAME}")'
        )


def _join_split_of_non_members(ranks: list[int]) -> None:
    """With ``device_id=`` on an NCCL default group, PyTorch has the ranks outside any new group split its communicator.

    They wait there for the members, which PyTorch expects to be making an NCCL group. So these split it too, and also
    take no part in the result.
    """
    helper = _variables_of("_new_process_group_helper")
    source: Any = helper.get("split_from")
    if (
        not hasattr(source, "perform_nocolor_split")
        or not helper["global_ranks_in_group"]
        or len(ranks) == dist.get_world_size()
    ):
        return
    do_others_split = not (
        _variables_of("_new_group_with_tag").get("use_local_synchronization")
        or getattr(distributed_c10d, "_use_torchcomms_enabled", bool)()
    )
    devices = _device_map()
    # Any other back end of a device map makes the split itself, and a map with two names of ours gets here twice.
    ours = [device for device, name in devices.items() if name == NAME or (name == "gloo" and _is_gloo_ours())]
    if do_others_split and set(devices.values()) <= {NAME, "gloo"} and helper["device"] == ours[0]:
        source.perform_nocolor_split(distributed_c10d._get_default_group().bound_device_id)


def _is_gloo_ours() -> bool:
    return issubclass(getattr(dist, "ProcessGroupGloo", object), BackendRingway)


def _device_map() -> dict[str, str]:
    """PyTorch does not pass the map on, so it is read from the function that is making the group."""
    for frame in _pytorchs_frames():
        for value in frame.f_locals.values():
            if isinstance(value, BackendConfig):
                return {device: str(name) for device, name in value.get_device_backend_map().items()}
    return {}


def _variables_of(function: str) -> Mapping[str, Any]:
    return next((frame.f_locals for frame in _pytorchs_frames() if frame.f_code.co_name == function), {})


def _pytorchs_frames() -> Iterator[FrameType]:
    """The calls of ``distributed_c10d`` that are in progress, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == distributed_c10d.__name__:
            yield frame
        frame = frame.f_back
