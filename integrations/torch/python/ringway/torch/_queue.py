"""The order of a group's collectives, and the completion of its requests.

Invariants:

- Collectives start in the order issued. One is deferred while it conflicts with an earlier one that is not complete:
  that is, while either writes memory that the other uses. Messages are never deferred.
- A request is done only when its result is in the program's tensors, and nothing writes them after that.
- The completion thread copies results back and starts deferred collectives, so neither needs a wait. It never runs the
  program's callbacks. A thread that waits does the same work itself, and so never depends on the completion thread.
- That thread is woken only for a request that leaves it work, since waking it costs as much as a small call.
- A step that is interrupted, as by Ctrl-C, can be taken again.
"""

import os
import threading
import time
import weakref
from collections import deque

from ringway._native import Accesses, Completions, Group, Operation
from ringway.torch._errors import Error, Explainer
from ringway.torch._request import Request

# How long a wait goes on before signal handlers are run.
_SLICE_SECONDS = 0.1
_queues: "weakref.WeakSet[Queue]" = weakref.WeakSet()


class Countdown:
    """Time left for waiting. It is counted in slices, so a stop of the process uses up no more than one."""

    def __init__(self, seconds: float) -> None:
        self.left = seconds

    def wait(self, operation: Operation) -> bool:
        """Whether the operation has ended in time. This does not start a message's deadline."""
        while self.left > 0:
            limit, began = min(self.left, _SLICE_SECONDS), time.monotonic()
            if operation.wait_for(limit):
                self.left -= min(time.monotonic() - began, limit)
                return True
            self.left -= limit
        return operation.is_finished()


class Queue:
    def __init__(self, group: Group, explainer: Explainer) -> None:
        self._group, self._explainer = group, explainer
        # A collective leaves `_deferred` only after it has joined `_started`.
        self._deferred: deque[Request] = deque()
        self._started: deque[Request] = deque()
        # The numbers of the last collective to start, of the last that is complete with all before it, and of the one
        # that the first deferred collective is waiting for.
        self._last = self._complete = self._awaited = 0
        # Collectives whose results could not be copied back, for the next barrier to report.
        self._failed: deque[Request] = deque()
        self._watched: dict[int, Request] = {}
        self._closed = False
        self._reset_threading()
        _queues.add(self)

    def _reset_threading(self) -> None:
        """A forked child does this too, since it lacks the threads that may have held these. Its calls all fail."""
        self._thread: threading.Thread | None = None
        self._order_lock, self._copy_lock = threading.RLock(), threading.RLock()
        self._advancing = False
        self._accesses, self._completions = Accesses(), Completions()

    def is_idle(self) -> bool:
        """Whether a blocking collective may go past the queue."""
        return not (self._deferred or self._started or self._failed)

    def submit(self, request: Request) -> None:
        """Starts a collective, now or as soon as it may."""
        try:
            self._deferred.append(request)
            # Otherwise whoever starts the collective before this one goes on to it.
            if _first(self._deferred) is request:
                self._advance()
        except BaseException as interruption:
            self._abort_for(interruption)
            raise

    def start(self, request: Request) -> None:
        """Starts a message, or a collective that goes past the queue."""
        if request.start is None or request.operation is not None:
            return
        try:
            if request.memory is not None:
                try:
                    request.memory.copy_in()
                except Exception as error:
                    if not request.is_message:
                        self._group.refuse(str(error))
                    raise
            request.operation = request.start()
        except Exception as error:  # noqa: BLE001
            request.error = error
        if request.operation is None:
            request.mark_done()

    def watch(self, request: Request) -> None:
        """Has a started request completed, and its ``on_done`` called, with no wait."""
        if request.operation is None:
            return self._finish(request)
        if self._thread is None:
            self._start_thread()
        self._watched[id(request)] = request
        if self._closed:
            self._collect(id(request))
        else:
            request.operation.notify(self._completions, id(request))

    def abandon(self, request: Request) -> None:
        """Has a collective whose handle was dropped let go of its tensors as soon as it ends."""
        request.abandoned = True
        if request.operation is not None:
            self.watch(request)

    def wait(self, request: Request, countdown: Countdown | None = None) -> bool:
        """Whether the request is done, well or not, before the countdown has run out."""
        while not request.done and request.operation is None:
            if not self._advance():
                raise Error("a signal handler or a finalizer waited for a collective while its thread was issuing one")
            if request.done or request.operation is not None or (oldest := _first(self._started)) is None:
                continue
            if countdown is not None or request.timeout is None or request.error is not None:
                if not self._wait_for_started(oldest, countdown):
                    return False
            elif not self._wait_for_started(oldest, Countdown(request.timeout)):
                text = f"a collective has waited {request.timeout:g}s, which is its timeout, for earlier ones to end"
                request.error = self._explainer("Timeout", None, text)
                self._group.abort(text)
        return self._wait_for_started(request, countdown)

    def poll(self, request: Request) -> bool:
        """Whether the request is done. This waits for no other rank."""
        if not request.done and request.operation is not None and request.operation.is_finished():
            self._wait_for_started(request, None)
        return request.done

    def flush(self, to_the_end: bool) -> None:
        """Waits until all collectives have started, or with ``to_the_end`` until they are complete."""
        while self._advance() and (to_the_end or self._deferred) and (oldest := _first(self._started)) is not None:
            self._wait_for_started(oldest, None)

    def unreported_failure(self) -> Exception | None:
        """A result that could not be copied back, and that no wait has raised."""
        return next((request.error for request in self._failed if not request.reported), None)

    def close(self) -> None:
        """Completes what is left once the native group has been closed, and ends the completion thread."""
        with self._order_lock:
            self._closed = True
        self._completions.close()
        if self._thread not in (None, threading.current_thread()) and not self._is_within_step():
            self._thread.join()
        for token in list(self._watched):
            self._collect(token)
        self._advance()

    def _advance(self) -> bool:
        """Starts the deferred collectives, up to the first that has a conflict.

        It does nothing, and returns false, for a signal handler or a finalizer that has interrupted this very method.
        """
        with self._order_lock:
            if self._advancing:
                return False
            try:
                self._advancing = True
                self._retire()
                while self._deferred and self._awaited <= self._complete:
                    self._start_first()
                    self._retire()
                if self._deferred and self._started and id(self._started[0]) not in self._watched:
                    self.watch(self._started[0])
            except BaseException as interruption:
                self._abort_for(interruption)
                raise
            finally:
                self._advancing = False
        return True

    def _abort_for(self, interruption: BaseException) -> None:
        """Whether the collective has taken its number is not known, so no later one may take place."""
        self._group.abort(f"a call was interrupted by {type(interruption).__name__}")

    def _start_first(self) -> None:
        request = self._deferred[0]
        if not request.number:
            accesses = () if request.memory is None else request.memory.accesses()
            self._awaited = self._accesses.claim(self._last + 1, self._complete, accesses)
            if self._awaited:
                return
            request.number = self._last = self._last + 1
        self.start(request)
        self._started.append(request)
        if not request.ends_with_its_operation():
            self.watch(request)
        self._deferred.popleft()

    def _retire(self) -> None:
        while self._started and self._started[0].has_ended():
            self._complete = self._started[0].number
            self._started.popleft()
        while self._failed and self._failed[0].reported:
            self._failed.popleft()

    def _wait_for_started(self, request: Request, countdown: Countdown | None) -> bool:
        if request.done or request.operation is None:
            return True
        if countdown is not None and not countdown.wait(request.operation):
            return False
        self._finish_operation(request)
        # Deferred collectives are left to the completion thread, so that their copying does not delay this wait.
        if request.number and not self._deferred:
            self._advance()
        return True

    def _finish_operation(self, request: Request) -> None:
        """Waits for a started request's operation, and puts its result in place."""
        memory, operation = request.memory, request.operation
        if not request.done and operation is not None and operation.wait():
            if request.is_barrier:
                self._finish_all_before(request)
            elif memory is not None and memory.copies_back:
                with self._copy_lock:
                    try:
                        if not request.done:
                            memory.copy_back(operation)
                    except Exception as error:  # noqa: BLE001
                        self._note_failure(request, error)
                    request.mark_done()
        request.mark_done()

    def _finish_all_before(self, barrier: Request) -> None:
        """Finishes the collectives before a barrier. Their operations have ended, since the barrier's has."""
        while (oldest := _first(self._started)) is not None and oldest.number < barrier.number:
            self._finish_operation(oldest)
            with self._order_lock:
                self._retire()
        with self._order_lock:
            while self._failed and self._failed[0].number < barrier.number:
                failed = self._failed.popleft()
                if not failed.reported:
                    barrier.error = barrier.error or failed.error

    def _note_failure(self, request: Request, error: Exception) -> None:
        request.error = error
        if request.number:
            self._failed.append(request)
        # Every rank finds a mismatch by itself. After any other failure, later calls would spread a stale tensor.
        if not (isinstance(error, Error) and error.kind == "Mismatch"):
            self._group.abort(f"a result could not be copied into its tensor: {type(error).__name__}: {error}")

    def _start_thread(self) -> None:
        with self._order_lock:
            if self._thread is None and not self._closed:
                thread = threading.Thread(target=self._serve, name="ringway-completion", daemon=True)
                thread.start()
                self._thread = thread

    def _serve(self) -> None:
        while tokens := self._completions.take():
            for token in tokens:
                try:
                    self._collect(token)
                except Exception as error:  # noqa: BLE001
                    self._group.abort(f"a call could not be completed: {type(error).__name__}: {error}")
            self._advance()

    def _collect(self, token: int) -> None:
        # A request that was watched twice leaves a spare token, which may stand for another request by now.
        request = self._watched.get(token)
        if request is not None and request.operation is not None and request.operation.is_finished():
            self._watched.pop(token, None)
            self._finish(request)

    def _finish(self, request: Request) -> None:
        self._finish_operation(request)
        on_done, request.on_done = request.on_done, None
        if on_done is not None:
            on_done()

    def _is_within_step(self) -> bool:
        """Whether this thread holds a lock that the completion thread may need, as in a signal handler it can."""
        return bool(self._order_lock._is_owned() or self._copy_lock._is_owned())  # type: ignore[attr-defined]


def _first(requests: deque[Request]) -> Request | None:
    try:
        return requests[0]
    except IndexError:
        return None


def _after_fork() -> None:
    for queue in _queues:
        queue._reset_threading()


os.register_at_fork(after_in_child=_after_fork)
