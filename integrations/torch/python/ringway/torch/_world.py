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
from ringway._plugin import NAME, setting
from ringway.torch._channel import Channel
from ringway.torch._errors import Error, Explainer
from ringway.torch._store import Store, all_on_loopback

_DEAD_AFTER_SECONDS = 30.0
_current: "World | None" = None
_jobs: "weakref.WeakSet[_Job]" = weakref.WeakSet()


def open_jobs() -> list[_native.Group]:
    """A group of each job that this process is in."""
    return [job.group for job in _jobs.copy()]


class _Job:
    def __init__(self, store: dist.Store, rank: int, ranks: list[int], seconds: float, name: str) -> None:
        self.ranks = ranks
        self.job_ranks = {theirs: ours for ours, theirs in enumerate(ranks)}
        loopback = all_on_loopback(store, rank, len(ranks), seconds)
        self.explainer = Explainer(ranks)
        # A program that was written for Gloo may pause a rank, or lose its network, for as long as its timeout.
        dead_after = None if name == NAME or setting("RINGWAY_DEAD_AFTER") else max(seconds, _DEAD_AFTER_SECONDS)
        self.group = _native.join(Store(store), loopback, rank, len(ranks), seconds, dead_after, self.explainer)
        self.channels: list[Channel] = []
        _jobs.add(self)

    def close(self) -> None:
        """Closes failed groups last: the last group leaves the job, and waits less for its peers if it has failed."""
        _jobs.discard(self)
        try:
            self.group.close()
        except Error as error:
            # This group has made no call, so its only failure of interest is a timeout in leaving the job.
            if error.kind == "Timeout":
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
        for channel in sorted(self.channels, key=lambda channel: channel.has_failed):
            channel.close()


class World:
    """All that has been made under one default group."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._jobs: list[_Job] = []
        self._default: weakref.ref[object] | None = None

    @property
    def is_shared(self) -> bool:
        """Whether it is that of PyTorch's default group."""
        return self is _current

    @staticmethod
    def of(default: dist.ProcessGroup | None) -> "World":
        """``None`` stands for a default group that is being made, and must then be given to ``belong_to``."""
        global _current
        if default is not None and _current is not None and _current._belongs_to(default):
            return _current
        if _current is not None:
            _current.close()
        _current = World()
        if default is not None:
            _current.belong_to(default)
        return _current

    def belong_to(self, default: object) -> None:
        self._default = weakref.ref(default)
        # This also runs when the interpreter exits.
        weakref.finalize(default, self.close)

    def open(self, store: dist.Store, rank: int, ranks: list[int], seconds: float, name: str) -> Channel:
        """The channel of these global ranks, in which this is number ``rank``. It waits for them all, as Gloo does."""
        job = next((job for job in self._jobs if all(one in job.job_ranks for one in ranks)), None)
        have_met = job is None
        if job is None:
            job = _Job(store, rank, ranks, seconds, name)
            self._jobs.append(job)
        explainer = Explainer(job.ranks, job.explainer)
        group = job.group.subgroup([job.job_ranks[one] for one in ranks], explainer)
        channel = Channel(group.with_timeout(seconds), explainer)
        job.channels = [*(one for one in job.channels if not one.closed), channel]
        if not have_met:
            channel.wait_for_members()
        return channel

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        jobs, self._jobs = self._jobs, []
        # Set by an exception that ends the program. The other ranks then hear why, and little is waited for.
        fatal = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        for channel in (channel for job in jobs for channel in job.channels):
            if fatal is not None and not channel.closed:
                channel.abort(f"{type(fatal).__name__}: {fatal}")
        for job in jobs:
            job.close()

    def _belongs_to(self, default: dist.ProcessGroup) -> bool:
        return self._pid == os.getpid() and self._default is not None and self._default() is default
