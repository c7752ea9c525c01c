"""A native group, with its queue and the threads that complete its futures."""

import heapq
import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence

from ringway import _native
from ringway.torch._callbacks import CallbackThreads
from ringway.torch._errors import Error, Explainer
from ringway.torch._profiling import Spans
from ringway.torch._queue import Countdown, Queue
from ringway.torch._request import Request

# How long closing waits for the callbacks of futures.
_CLOSING_SECONDS = 30.0
_RECHECK_SECONDS = 0.1


class Channel:
    def __init__(self, group: _native.Group, explainer: Explainer, stands_for_gloo: bool) -> None:
        self.stands_for_gloo = stands_for_gloo
        self.group = group
        self.queue = Queue(group, explainer)
        self.collective_callbacks = CallbackThreads(grows=False)
        self.message_callbacks = CallbackThreads(grows=True)
        self.spans = Spans()
        # The global rank of each rank of the job.
        self.job_ranks = explainer.ranks
        self.closed = False
        # The collectives whose futures are not complete, by their place in the order issued.
        self._futures: list[tuple[int, Sequence[Request], Callable[[], None]]] = []
        self._futures_lock = threading.RLock()
        self._explainer = explainer
        self._pid = os.getpid()
        self._closing = threading.Lock()

    @property
    def has_failed(self) -> bool:
        """Whether a failure of the group has been reported to the program."""
        return self._explainer.has_reported

    def wait_for_members(self) -> None:
        """The barrier with which a group begins. If it fails, the channel is closed."""
        self.queue.start(request := Request(lambda: self.group.barrier(True)))
        try:
            self.wait([request])
            request.check()
        except BaseException as error:
            if isinstance(error, Error):
                error.args = (f"the members of a new group did not all come to it: {error}",)
            self.close()
            raise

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

    def complete_in_order(self, issued: int, requests: Sequence[Request], complete: Callable[[], None]) -> None:
        """Has the collectives' thread call ``complete`` once ``requests`` are done, after those of earlier calls."""
        with self._futures_lock:
            heapq.heappush(self._futures, (issued, requests, complete))
        self.collective_callbacks.submit(self._complete_earliest)

    def _complete_earliest(self) -> None:
        # The program may ask for an earlier call's future while this waits, and may need it before this one can end.
        while True:
            earliest = self._futures[0]
            if self.wait(earliest[1], Countdown(_RECHECK_SECONDS)):
                with self._futures_lock:
                    if self._futures[0] is earliest:
                        heapq.heappop(self._futures)
                        break
        earliest[2]()

    def interrupt(self, interruption: BaseException) -> None:
        """Fails the group, since the call would otherwise go on writing into tensors that the program reuses."""
        self.abort(f"its wait was interrupted by {type(interruption).__name__}")

    def abort(self, reason: str) -> None:
        self._explainer.note_failure()
        self.group.abort(reason)

    def give_up(self, reason: str) -> None:
        """Ends the calls that are in progress here, and lets closing say nothing of a failure.

        With no such call the group is left as it is, since the other ranks may still be in its last one.
        """
        self.note_failure_known()
        if self.group.in_progress():
            self.group.abort(reason)

    def note_failure_known(self) -> None:
        self._explainer.note_failure()

    def close(self) -> None:
        """Warns of a failure that no call has raised. It does not raise, since it mostly runs while cleaning up."""
        if self._pid != os.getpid() or not self._closing.acquire(blocking=False):
            return
        self.closed = True
        try:
            # The native group would wait too, but past Ctrl-C. After a failure it knows when to give up.
            self.queue.flush(to_the_end=not self._explainer.job.has_reported)
        except BaseException as interruption:
            self.interrupt(interruption)
            raise
        finally:
            self._close_flushed()

    def _close_flushed(self) -> None:
        known, job_has_failed = self.has_failed, self._explainer.job.has_reported
        try:
            self.group.close()
            if (failure := self.queue.unreported_failure()) is not None:
                warnings.warn(str(failure), RuntimeWarning, stacklevel=3)
        except Error as error:
            # A rank that has gone fails every group that it was in.
            if not known and not (job_has_failed and error.kind in ("RankLost", "Aborted")):
                warnings.warn(str(error), RuntimeWarning, stacklevel=3)
        finally:
            self.queue.close()
            deadline = time.monotonic() + _CLOSING_SECONDS
            self.collective_callbacks.close(deadline)
            self.message_callbacks.close(deadline)
            self.spans.close(deadline)
