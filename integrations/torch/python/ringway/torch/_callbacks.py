"""The threads that complete a group's futures, and so run the program's callbacks."""

import queue
import threading
import time
from collections.abc import Callable

# How long the futures of messages stand still before a further thread is started for them.
_STALL_SECONDS = 0.05
_this_thread = threading.local()


def in_callback() -> bool:
    return getattr(_this_thread, "runs_callbacks", False)


class CallbackThreads:
    """Runs tasks in order on one thread.

    If it ``grows``, a further thread is added whenever all are held up while tasks are waiting. So a task may wait for
    a later one, and the threads number about as many as the tasks that block at once.
    """

    def __init__(self, grows: bool) -> None:
        self._grows = grows
        self._lock = threading.RLock()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._taken = 0
        # One that is still inside PyTorch when the interpreter exits would abort the process.
        self._threads: list[threading.Thread] = []
        self._submitted = threading.Event()
        self._closed = False

    def submit(self, task: Callable[[], None]) -> None:
        """After ``close``, the task runs on this thread."""
        with self._lock:
            if not self._closed:
                if not self._threads:
                    self._add_thread(self._serve)
                    if self._grows:
                        self._add_thread(self._supervise)
                self._tasks.put(task)
                self._submitted.set()
                return
        task()

    def close(self, deadline: float) -> None:
        """Waits until ``deadline``, by the monotonic clock, for the tasks that have been submitted."""
        with self._lock:
            self._closed = True
            self._tasks.put(None)
            self._submitted.set()
        # The list may grow meanwhile.
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(deadline - time.monotonic())

    def _add_thread(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name="ringway-futures", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        _this_thread.runs_callbacks = True
        while (task := self._tasks.get()) is not None:
            self._taken += 1
            task()
            del task  # It holds tensors.
        self._tasks.put(None)

    def _supervise(self) -> None:
        while self._has_tasks() or not self._closed:
            self._submitted.wait()
            with self._lock:
                if not self._closed:
                    self._submitted.clear()
            while self._has_tasks():
                taken = self._taken
                time.sleep(_STALL_SECONDS)
                if self._taken == taken and self._has_tasks():
                    self._add_thread(self._serve)

    def _has_tasks(self) -> bool:
        """The ``None`` that ends the threads is no task."""
        return self._tasks.qsize() > self._closed
