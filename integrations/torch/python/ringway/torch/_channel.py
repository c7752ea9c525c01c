"""A native group, with its queue and the threads that complete its futures."""

import os
import threading
import time
import warnings
from collections.abc import Sequence

from ringway import _native
from ringway.torch._callbacks import CallbackThreads
from ringway.torch._errors import Error, Explainer
from ringway.torch._queue import Countdown, Queue
from ringway.torch._request import Request

# How long closing waits for the next collective to end while any is deferred, and for the callbacks of futures.
_CLOSING_SECONDS = 30.0


class Channel:
    def __init__(self, group: _native.Group, explainer: Explainer) -> None:
        self.group = group
        self.queue = Queue(group, explainer)
        self.collective_callbacks = CallbackThreads(grows=False)
        self.message_callbacks = CallbackThreads(grows=True)
        self.closed = False
        self._explainer = explainer
        self._pid = os.getpid()
        self._closing = threading.Lock()

    @property
    def has_failed(self) -> bool:
        """As far as the program has been told."""
        return self._explainer.has_spoken

    def refuse(self, reason: str) -> None:
        """Stands for a collective that this rank has refused, in that collective's place in the order."""
        self.queue.submit(Request(lambda: self.group.refuse(reason)))

    def wait(self, requests: Sequence[Request], countdown: Countdown | None = None) -> bool:
        """Whether all are done, well or not, in time. An interrupted wait fails the group."""
        try:
            for request in requests:
                if not self.queue.wait(request, countdown):
                    return False
        except BaseException as interruption:
            self.interrupt(interruption)
            for request in requests:
                self.queue.wait(request)
            raise
        return True

    def interrupt(self, interruption: BaseException) -> None:
        """Without this, a call would go on writing into tensors that the program takes for its own."""
        self.abort(f"its wait was interrupted by {type(interruption).__name__}")

    def abort(self, reason: str) -> None:
        self._explainer.note_failure()
        self.group.abort(reason)

    def close(self) -> None:
        """Warns of a failure that no call has raised. It does not raise, since it mostly runs while cleaning up."""
        if self._pid != os.getpid() or not self._closing.acquire(blocking=False):
            return
        self.closed = True
        try:
            self.queue.flush(_CLOSING_SECONDS)
        except BaseException as interruption:
            self.interrupt(interruption)
            raise
        finally:
            self._close_flushed()

    def _close_flushed(self) -> None:
        known, job_has_failed = self.has_failed, self._explainer.job.has_spoken
        try:
            self.group.close()
        except Error as error:
            # A rank that has gone fails every group that it was in.
            if not known and not (job_has_failed and error.kind in ("RankLost", "Aborted")):
                warnings.warn(str(error), RuntimeWarning, stacklevel=3)
        finally:
            self.queue.close()
            deadline = time.monotonic() + _CLOSING_SECONDS
            self.collective_callbacks.close(deadline)
            self.message_callbacks.close(deadline)
