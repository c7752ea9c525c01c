"""The links that the groups of this process share.

PyTorch calls a back end only on the members of a new group, so the first group over some ranks joins a ringway job of
those, and every later group within them is a subgroup of it. All members choose the same job because jobs last as long
as PyTorch's default group does. When that group is reconfigured or shrunk, the ranks get new numbers, and its new job
takes the place of all earlier ones.
"""

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable

import torch.distributed as dist

from ringway import _native
from ringway._plugin import setting
from ringway.torch import _port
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
    def __init__(self, group: _native.Group, explainer: Explainer) -> None:
        """``group`` has all the job's ranks, and makes no call. A rank that has lost its global number has -1."""
        self.group, self.explainer = group, explainer
        self.job_ranks = {theirs: ours for ours, theirs in enumerate(explainer.ranks) if theirs >= 0}
        self.channels: list[Channel] = []
        # A job of one has no port.
        self._port = _port.share(group.endpoint()) if len(explainer.ranks) > 1 else None

    @staticmethod
    def join(store: dist.Store, rank: int, ranks: list[int], seconds: float, dead_after: float | None) -> "_Job":
        size, explainer = len(ranks), Explainer(ranks)
        loopback, port = all_on_loopback(store, rank, size, seconds), _port.shared() if size > 1 else None
        return _Job(_native.join(Store(store), loopback, rank, size, seconds, dead_after, port, explainer), explainer)

    def open(self, ranks: Iterable[int], seconds: float, stands_for_gloo: bool) -> Channel:
        explainer = Explainer(self.explainer.ranks, self.explainer)
        group = self.group.subgroup([self.job_ranks[one] for one in ranks], explainer)
        channel = Channel(group.with_timeout(seconds), explainer, stands_for_gloo)
        self.channels = [*(one for one in self.channels if not one.closed), channel]
        return channel

    def renumbered(self, ranks: list[int]) -> "_Job":
        """The same job, in which these global ranks are numbered from 0, and the others have no number."""
        numbers = {theirs: number for number, theirs in enumerate(ranks)}
        explainer = Explainer([numbers.get(theirs, -1) for theirs in self.explainer.ranks])
        return _Job(self.group.subgroup(list(range(len(explainer.ranks))), explainer), explainer)

    def close(self, with_gloos: bool) -> None:
        """Closes failed groups last: the last group leaves the job, and waits less for its peers if it has failed."""
        self.close_own_group()
        for channel in sorted(self.channels, key=lambda channel: channel.has_failed):
            if with_gloos or not channel.stands_for_gloo:
                channel.close()

    def close_own_group(self) -> None:
        """The job then ends with its last channel."""
        self._port = None
        try:
            self.group.close()
        except Error as error:
            # This group has made no call, so its only failure of interest is a timeout in leaving the job.
            if error.kind == "Timeout":
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)


class World:
    """All that has been made under one default group."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.jobs: list[_Job] = []
        # Jobs whose ranks have been given other numbers, and of which a group is still open.
        self.past_jobs: list[_Job] = []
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

    def make_current(self, default: dist.ProcessGroup) -> None:
        """For the successor of PyTorch's default group."""
        global _current
        _current = self
        self.belong_to(default)

    def open(self, store: dist.Store, rank: int, ranks: list[int], seconds: float, stands_for_gloo: bool) -> Channel:
        """The channel of these global ranks, in which this is number ``rank``. It waits for them all, as Gloo does."""
        job = self._job_of(ranks)
        is_lazy = stands_for_gloo and setting("TORCH_GLOO_LAZY_INIT").lower() in ("1", "y")
        waits = job is not None and not is_lazy
        if job is None:
            job = _Job.join(store, rank, ranks, seconds, self.dead_after(seconds, stands_for_gloo))
            self.jobs.append(job)
        channel = job.open(ranks, seconds, stands_for_gloo)
        if waits:
            channel.wait_for_members()
        return channel

    def replace(
        self, group: _native.Group, explainer: Explainer, old: Channel | None, seconds: float, stands_for_gloo: bool
    ) -> Channel:
        """Goes on with the job of ``group``, and returns the channel of all its ranks, which follows ``old``."""
        job, replaced = _Job(group, explainer), self.jobs
        in_use = [one for one in self.past_jobs if not all(channel.closed for channel in one.channels)]
        self.jobs, self.past_jobs = [job], in_use + replaced

        def close() -> None:
            for one in replaced:
                one.close_own_group()
            if old is not None:
                old.close()

        if old is not None:
            old.give_up("the group has been reconfigured")
        # Leaving a job waits for its ranks, of which one may be stopped.
        threading.Thread(target=close, name="ringway-close").start()
        return job.open(explainer.ranks, seconds, stands_for_gloo)

    def check_numbering(self, channel: Channel) -> None:
        """Raises if the global ranks are no longer those that the group of ``channel`` was made with."""
        if any(channel in job.channels for job in self.past_jobs):
            raise Error(
                "this group was made before the default group was reconfigured, so no other can be made from it"
            )

    def successor(self, ranks: list[int]) -> "World":
        """The world of these global ranks, numbered from 0. It keeps their links."""
        world, job = World(), self._job_of(ranks)
        world.jobs = [] if job is None else [job.renumbered(ranks)]
        return world

    def release(self) -> None:
        """Closes all but the groups that stand for Gloo's. Each of those lasts for as long as the program holds it."""
        if self.pid == os.getpid() and not self._is_released:
            self._is_released = True
            for job in self.past_jobs + self.jobs:
                job.close(with_gloos=False)

    def dead_after(self, seconds: float, stands_for_gloo: bool) -> float | None:
        """A program that was written for Gloo may pause a rank, or lose its network, for as long as its timeouts."""
        if not stands_for_gloo or setting("RINGWAY_DEAD_AFTER"):
            return None
        return max(seconds, _SHARED_DEAD_AFTER_SECONDS if self.is_shared else _DEAD_AFTER_SECONDS)

    def _job_of(self, ranks: list[int]) -> _Job | None:
        return next((job for job in self.jobs if all(one in job.job_ranks for one in ranks)), None)

    def _belongs_to(self, default: dist.ProcessGroup) -> bool:
        return self.pid == os.getpid() and self._default is not None and self._default() is default


def _jobs() -> list[_Job]:
    return [job for world in _worlds.copy() if world.pid == os.getpid() for job in world.past_jobs + world.jobs]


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
