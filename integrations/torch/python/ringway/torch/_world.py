"""The links that the groups of this process share.

PyTorch calls a back end only on the members of a new group, so the first group over some ranks joins a ringway job of
those, and every later group within them is a subgroup of it. All members choose the same job because jobs last as long
as PyTorch's default group does.
"""

import os
import sys
import warnings
import weakref

import torch.distributed as dist

from ringway import _native
from ringway._plugin import setting
from ringway.torch._channel import Channel
from ringway.torch._errors import Error, Explainer
from ringway.torch._store import Store, all_on_loopback

# The least silence that counts as death in place of Gloo: in a job of one group, and in one that further groups may share.
_DEAD_AFTER_SECONDS = 30.0
_SHARED_DEAD_AFTER_SECONDS = 1800.0
_current: "World | None" = None
_worlds: "weakref.WeakSet[World]" = weakref.WeakSet()


def open_groups() -> list[_native.Group]:
    """An open group of each job that this process is in."""
    channels = (next((one for one in job.channels if not one.closed), None) for job in _jobs())
    return [channel.group for channel in channels if channel is not None]


class _Job:
    def __init__(
        self, store: dist.Store, rank: int, ranks: list[int], seconds: float, dead_after: float | None
    ) -> None:
        self.ranks = ranks
        self.job_ranks = {theirs: ours for ours, theirs in enumerate(ranks)}
        loopback = all_on_loopback(store, rank, len(ranks), seconds)
        self.explainer = Explainer(ranks)
        self.group = _native.join(Store(store), loopback, rank, len(ranks), seconds, dead_after, self.explainer)
        self.channels: list[Channel] = []

    def close(self, with_gloos: bool) -> None:
        """Closes failed groups last: the last group leaves the job, and waits less for its peers if it has failed."""
        try:
            self.group.close()
        except Error as error:
            # This group has made no call, so its only failure of interest is a timeout in leaving the job.
            if error.kind == "Timeout":
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
        for channel in sorted(self.channels, key=lambda channel: channel.has_failed):
            if with_gloos or not channel.stands_for_gloo:
                channel.close()


class World:
    """All that has been made under one default group."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.jobs: list[_Job] = []
        self._default: weakref.ref[object] | None = None
        self._is_released = False
        _worlds.add(self)

    @property
    def is_shared(self) -> bool:
        """Whether it is that of PyTorch's default group."""
        return self is _current and not self._is_released

    @staticmethod
    def of(default: dist.ProcessGroup | None) -> "World":
        """``None`` stands for a default group that is being made, and must then be given to ``belong_to``."""
        global _current
        if default is not None and _current is not None and _current._belongs_to(default):
            return _current
        if _current is not None:
            _current.release()
        _current = World()
        if default is not None:
            _current.belong_to(default)
        return _current

    def belong_to(self, default: object) -> None:
        self._default = weakref.ref(default)
        weakref.finalize(default, self.release).atexit = False

    def open(self, store: dist.Store, rank: int, ranks: list[int], seconds: float, stands_for_gloo: bool) -> Channel:
        """The channel of these global ranks, in which this is number ``rank``. It waits for them all, as Gloo does."""
        job = next((job for job in self.jobs if all(one in job.job_ranks for one in ranks)), None)
        is_lazy = stands_for_gloo and setting("TORCH_GLOO_LAZY_INIT").lower() in ("1", "y")
        waits = job is not None and not is_lazy
        if job is None:
            job = _Job(store, rank, ranks, seconds, self._dead_after(seconds) if stands_for_gloo else None)
            self.jobs.append(job)
        explainer = Explainer(job.ranks, job.explainer)
        group = job.group.subgroup([job.job_ranks[one] for one in ranks], explainer)
        channel = Channel(group.with_timeout(seconds), explainer, stands_for_gloo)
        job.channels = [*(one for one in job.channels if not one.closed), channel]
        if waits:
            channel.wait_for_members()
        return channel

    def release(self) -> None:
        """Closes all but the groups that stand for Gloo's. Each of those lasts for as long as the program holds it."""
        if self.pid == os.getpid() and not self._is_released:
            self._is_released = True
            for job in self.jobs:
                job.close(with_gloos=False)

    def _dead_after(self, seconds: float) -> float | None:
        """A program that was written for Gloo may pause a rank, or lose its network, for as long as its timeouts."""
        if setting("RINGWAY_DEAD_AFTER"):
            return None
        return max(seconds, _SHARED_DEAD_AFTER_SECONDS if self.is_shared else _DEAD_AFTER_SECONDS)

    def _belongs_to(self, default: dist.ProcessGroup) -> bool:
        return self.pid == os.getpid() and self._default is not None and self._default() is default


def _jobs() -> list[_Job]:
    return [job for world in _worlds.copy() if world.pid == os.getpid() for job in world.jobs]


def _close_at_exit() -> None:
    jobs = _jobs()
    # Set by an exception that ends the program. The other ranks then hear why, and little is waited for.
    fatal = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for channel in (channel for job in jobs for channel in job.channels):
        if fatal is not None and not channel.closed:
            channel.abort(f"{type(fatal).__name__}: {fatal}")
    for job in jobs:
        job.close(with_gloos=True)


# Unlike `atexit.register`, this runs after the handlers that the program registered before it made a group.
weakref.finalize(World, _close_at_exit)
