"""A native group, with the thread that completes its futures."""

import queue
import threading
import warnings
from collections.abc import Callable

from ringway import _native
from ringway.torch._errors import Error, Explainer

_this_thread = threading.local()


class Channel:
    def __init__(self, group: _native.Group, explainer: Explainer) -> None:
        self.group = group
        self.closed = False
        self._explainer = explainer
        self._lock = threading.Lock()
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._completer: threading.Thread | None = None

    def complete(self, chore: Callable[[], None], *, in_order: bool) -> None:
        """Has another thread run ``chore``, which waits for an operation and then runs its future's callbacks.

        Collectives share a thread. A message may wait for any time, so each gets its own.
        """
        # A callback that waits for a further future, as PowerSGD's do, would wait for its own thread.
        if getattr(_this_thread, "completes", False):
            chore()
            return
        if not in_order:
            threading.Thread(target=chore, name="ringway-message", daemon=True).start()
            return
        with self._lock:
            queued = not self.closed
            if queued:
                self._chores.put(chore)
                if self._completer is None:
                    self._completer = threading.Thread(target=self._serve, name="ringway-futures", daemon=True)
                    self._completer.start()
        if not queued:
            chore()

    def abort(self, reason: str) -> None:
        self._explainer.has_spoken = True
        self.group.abort(reason)

    def close(self) -> None:
        """Warns of a failure that no call has raised. It does not raise, since it mostly runs while cleaning up."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
        known = self._explainer.has_spoken
        try:
            self.group.close()
        except Error as error:
            if not known:
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
        finally:
            self._chores.put(None)
        if self._completer is not None and self._completer is not threading.current_thread():
            self._completer.join()

    def _serve(self) -> None:
        _this_thread.completes = True
        while (chore := self._chores.get()) is not None:
            chore()
            del chore  # It holds tensors.
