"""PyTorch's ``reconfigure``: the back end stays the same object, and its members change."""

from datetime import timedelta
from typing import Any, NoReturn

from torch._C import _distributed_c10d as c10d

from ringway import _native
from ringway._plugin import NAME
from ringway.torch import _port
from ringway.torch._errors import Error, Explainer
from ringway.torch._member import Member
from ringway.torch._renumbering import renumber
from ringway.torch._work import Work
from ringway.torch._world import World


class _Unconnected:
    """Stands for the channel until the back end has one of its own, which then hides this."""

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else self._refuse()

    def _refuse(self) -> NoReturn:
        raise Error(
            "this group was made with enable_reconfigure=True, and has no members until `reconfigure` is called"
        )


class Reconfigurable(Member):
    """Each epoch is a job of its own, which is formed from the members' handles and needs no store."""

    supports_reconfigure = True
    _channel: Any = _Unconnected()
    _waits_for_reconfigure = False
    _endpoint: _native.Endpoint | None = None
    _shared_port: _native.Endpoint | None = None

    def get_reconfigure_handle(self) -> str:
        """It stays the same for as long as the back end lives."""
        return self._own_endpoint().handle()

    def reconfigure(self, opts: Any) -> Work:
        """It returns once all members have come. If that fails, the group stays as it was."""
        handles = list(opts.handles) if isinstance(opts.handles, list) else sorted(opts.handles)
        endpoint, explainer = self._own_endpoint(), Explainer(range(len(handles)))
        seconds = self._seconds() if opts.timeout is None else opts.timeout.total_seconds()
        try:
            group = endpoint.group(opts.uuid, handles, seconds, explainer)
        except Error as error:
            error.args = (str(error).replace("of init_process_group or new_group", "of reconfigure"),)
            raise
        old = self._channel if self._is_connected() else None
        if old is not None:
            self._finalizer.detach()
        if not self._ends_world:
            self._leave_shared_world()
        self._use(self._world.replace(group, explainer, old, self._seconds(), self._name != NAME))
        self._rank, self._size, self._ranks = group.rank(), len(handles), list(range(len(handles)))
        self._sequence = 0
        renumber(self, self._rank, self._size)
        return Work(self._channel, (), [])

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        if self._is_connected():
            super().set_timeout(timeout)

    _set_default_timeout = set_timeout

    def get_error(self) -> Any:
        return super().get_error() if self._is_connected() else c10d.ErrorType.SUCCESS

    def abort(self) -> None:
        """A group that has a handle can be reconfigured afterwards."""
        if self._endpoint is None and self._is_connected():
            super().abort()
        elif self._is_connected():
            reason = "the program called abort()"
            if self._channel.stands_for_gloo:
                self._channel.give_up(reason)
            else:
                self._channel.abort(reason)

    def shutdown(self) -> None:
        self._endpoint = self._shared_port = None
        if self._ends_world or self._is_connected():
            super().shutdown()

    def _connect(self) -> None:
        if not self._waits_for_reconfigure:
            super()._connect()

    def _is_connected(self) -> bool:
        return "_channel" in vars(self)

    def _leave_shared_world(self) -> None:
        """A subgroup's new members have no global ranks, so it can share no job with the other groups."""
        self._world = World()
        self._world.belong_to(self)
        self.end_world_at_shutdown()

    def _own_endpoint(self) -> _native.Endpoint:
        if self._endpoint is None:
            dead_after = self._world.dead_after(self._seconds(), self._name != NAME)
            self._endpoint = _native.Endpoint(dead_after, _port.shared(), Explainer([]))
            self._shared_port = _port.share(self._endpoint)
        return self._endpoint
