"""A native group, with the thread that completes its futures."""

import queue
import threading
import time
import warnings
import weakref
from collections.abc import Callable

from ringway import _native
from ringway.torch._errors import Error, Explainer

# How long closing waits for the callbacks of futures.
_CALLBACK_SECONDS = 30.0
_this_thread = threading.local()


class Channel:
    def __init__(self, group: _native.Group, explainer: Explainer) -> None:
        self.group = group
        self.closed = False
        self._explainer = explainer
        self._lock = threading.Lock()
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._serving = False
        # One that is still inside PyTorch when the interpreter exits would abort the process.
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    @property
    def has_failed(self) -> bool:
        """As far as the program has been told."""
        return self._explainer.has_spoken

    def complete(self, chore: Callable[[], None], *, in_order: bool) -> None:
        """Has another thread run ``chore``, which waits for an operation and then runs its future's callbacks.

        Collectives share a thread. A message may wait for any time, so each gets its own.
        """
        with self._lock:
            # A callback that waits for a further collective, as PowerSGD's do, would wait for its own thread.
            if not self.closed and not (in_order and getattr(_this_thread, "completes", False)):
                self._hand_over(chore, in_order)
                return
        chore()

    def abort(self, reason: str) -> None:
        self._explainer.note_failure()
        self.group.abort(reason)

    def close(self) -> None:
        """Warns of a failure that no call has raised. It does not raise, since it mostly runs while cleaning up."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
        known, job_has_failed = self.has_failed, self._explainer.job.has_spoken
        try:
            self.group.close()
        except Error as error:
            # A rank that has gone fails every group that it was in.
            if not known and not (job_has_failed and error.kind in ("RankLost", "Aborted")):
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
        finally:
            self._chores.put(None)
        deadline = time.monotonic() + _CALLBACK_SECONDS
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(deadline - time.monotonic())

    def _hand_over(self, chore: Callable[[], None], in_order: bool) -> None:
        if in_order:
            self._chores.put(chore)
            if self._serving:
                return
        thread = threading.Thread(
            target=_run, args=[self._serve if in_order else chore], name="ringway-futures", daemon=True
        )
        thread.start()
        self._threads.add(thread)
        self._serving |= in_order

    def _serve(self) -> None:
        while (chore := self._chores.get()) is not None:
            chore()
            del chore  # It holds tensors.


def _run(chore: Callable[[], None]) -> None:
    _this_thread.completes = True
    chore()
