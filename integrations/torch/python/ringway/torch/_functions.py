"""The parts of the library for which ``torch.distributed`` has no function."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ringway.torch._backend import backends_of
from ringway.torch._channel import Channel
from ringway.torch._errors import Error
from ringway.torch._member import Member
from ringway.torch._world import open_groups


@dataclass(frozen=True)
class RailCounters:
    """One path of a link. ``transport`` is ``"shm"``, ``"verbs"`` or ``"tcp"``, and the counts are bytes."""

    path: str
    transport: str
    is_up: bool
    sent: int
    received: int


@dataclass(frozen=True)
class LinkCounters:
    """The link to the global rank ``peer``, which has been repaired so many times."""

    peer: int
    repairs: int
    rails: list[RailCounters]


@dataclass(frozen=True)
class Counters:
    """The operations that this rank has started, the time that it has waited for them, and its links."""

    calls: int
    waiting_seconds: float
    links: list[LinkCounters]


@contextlib.contextmanager
def busy(label: str, group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """Declares long work, during which ranks that wait for this one show ``label`` and do not time out.

    It holds in all groups that share links with ``group``, and with no group in all of this process's groups. So with
    no group it does nothing in a program that runs on Gloo.
    """
    guards = [one.busy(str(label)) for one in (open_groups() if group is None else [_channel_of(group).group])]
    try:
        yield
    finally:
        for guard in guards:
            guard.end()


def counters(group: dist.ProcessGroup | None = None) -> Counters:
    """What this rank has done so far, in all groups that share links with ``group``."""
    channel = _channel_of(group)
    calls, waiting, links = channel.group.counters()
    return Counters(
        calls,
        waiting,
        [
            LinkCounters(channel.job_ranks[peer], repairs, [RailCounters(*rail) for rail in rails])
            for peer, repairs, rails in links
        ],
    )


def layout_fingerprint(group: dist.ProcessGroup | None = None) -> int:
    """Two runs with the same fingerprint, inputs and settings get the same bits."""
    return _channel_of(group).group.layout_fingerprint()


def _channel_of(group: Any) -> Channel:
    group = dist.distributed_c10d._get_default_group() if group is None else group
    for member in (group, *backends_of(group)):
        if isinstance(member, Member):
            return member.channel
    raise Error("this rank is not in the group, or the group does not run on ringway")
