"""Making a process group, when PyTorch asks for one."""

import inspect
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import BackendConfig

from ringway._plugin import NAME
from ringway.torch._group import ProcessGroupRingway
from ringway.torch._world import World


def create(options: Any, backend_options: object) -> ProcessGroupRingway:
    _refuse_shared_device_map()
    if backend_options is not None:
        raise ValueError("the ringway back end takes no pg_options; its settings are the RINGWAY_* variables")
    is_default = not options.global_ranks_in_group
    ranks = list(options.global_ranks_in_group or range(options.group_size))
    # Some programs make a further default group, of other processes, with PyTorch's private functions.
    is_separate = is_default and dist.is_initialized()
    world = World() if is_separate else World.of(None if is_default else dist.group.WORLD)
    channel = world.open(options.store, options.group_rank, ranks, options.timeout.total_seconds())
    group = ProcessGroupRingway(channel, options.store, options.group_rank, ranks, world if is_default else None)
    if is_default:
        world.belong_to(group)
    return group


def _refuse_shared_device_map() -> None:
    """A process group that is written in Python replaces the whole group, with the back ends of other devices."""
    devices = _device_map()
    others = {device: name for device, name in devices.items() if name != NAME}
    if others:
        asked = ",".join(f"{device}:{name}" for device, name in devices.items())
        other = next(iter(others.values()))
        raise ValueError(
            f'the back end "{asked}" would send every tensor through ringway, and PyTorch would drop {other}\n'
            "  give each its own group:\n"
            f'    dist.init_process_group("{other}")\n'
            f'    group = dist.new_group(backend="{NAME}")'
        )


def _device_map() -> dict[str, str]:
    """PyTorch does not pass the map on, so it is read from the function that is making the group."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == BackendConfig.__module__:
            for value in frame.f_locals.values():
                if isinstance(value, BackendConfig):
                    return {device: str(name) for device, name in value.get_device_backend_map().items()}
        frame = frame.f_back
    return {}
