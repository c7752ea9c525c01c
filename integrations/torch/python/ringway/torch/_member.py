"""What the back end and the process group have in common beside their calls: timeouts, errors and shutdown."""

import weakref
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from ringway._plugin import NAME
from ringway.torch._channel import Channel
from ringway.torch._short_cuts import ShortCuts
from ringway.torch._world import World


class Member(ShortCuts):
    """This process's part in a group."""

    supports_coalescing = False
    supports_shrinking = False
    supports_time_estimate = False

    def _join(self, world: World, store: c10d.Store, rank: int, ranks: list[int], options: Any) -> None:
        """``ranks`` are the members' numbers in ``world``. ``options`` give the name and the timeout."""
        self._rank, self._size, self._ranks = rank, len(ranks), ranks
        self._world, self._store, self._options, self._name = world, store, options, options.backend
        self._ends_world = False
        self._connect()

    def _connect(self) -> None:
        self._use(self._world.open(self._store, self._rank, self._ranks, self._seconds(), self._name != NAME))

    def _use(self, channel: Channel) -> None:
        self._channel = channel
        # At exit the world closes the channel, and may have to abort it first.
        self._finalizer = weakref.finalize(self, channel.close)
        self._finalizer.atexit = False

    def _seconds(self) -> float:
        seconds: float = self._options._timeout.total_seconds()
        return seconds

    def end_world_at_shutdown(self) -> None:
        self._ends_world = True

    @property
    def channel(self) -> Channel:
        return self._channel

    @property
    def options(self) -> Any:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self._channel.group = self._channel.group.with_timeout(timeout.total_seconds())

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence

    def _set_sequence_number_for_group(self) -> None:
        """As on Gloo, the count starts at 0 on every rank, so there is nothing to agree on."""

    def get_error(self) -> Any:
        kinds: Any = c10d.ErrorType
        kind, rank = self._channel.group.failure() or ("Closed", None)
        if kind == "Aborted" and rank is not None and self._channel.job_ranks[rank] != self._ranks[self._rank]:
            return kinds.REMOTE_ERROR
        return {"Closed": kinds.SUCCESS, "Timeout": kinds.TIMEOUT}.get(kind, kinds.COMM_ERROR)

    def abort(self) -> None:
        """Gloo's does nothing, and programs call it to drop a group whose last call the other ranks are still in."""
        if not self._channel.stands_for_gloo:
            self._channel.abort("the program called abort()")
            self.shutdown()

    def shutdown(self) -> None:
        """Gloo's does nothing, so a model that still holds its group goes on working."""
        if self._ends_world:
            self._world.release()
        elif not self._channel.stands_for_gloo:
            self._channel.close()

    def _enable_collectives_timing(self) -> None:
        """Gloo accepts this too, and times nothing."""


def options_of(name: str, timeout: timedelta) -> Any:
    """Programs that believe that they have Gloo may use the further fields of its options."""
    if name == "gloo":
        options = _GlooOptions()
        options._timeout = timeout
        return options
    return c10d.Backend.Options(name, timeout)


_GlooOptions: Any = getattr(getattr(c10d, "ProcessGroupGloo", None), "_Options", None)
