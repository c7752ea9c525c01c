from collections.abc import Iterable
from typing import Any, ClassVar, Protocol, TypeAlias, final

from typing_extensions import Self

# An address and a number of elements.
_Piece: TypeAlias = tuple[int, int]
# A rail's path and transport, whether it is up, and the bytes sent and received.
_Rail: TypeAlias = tuple[str, str, bool, int, int]

class _Explain(Protocol):
    def __call__(self, kind: str, rank: int | None, text: str, process: tuple[str, int] | None = None, /) -> Exception:
        """Makes an exception. ``process`` is the host and the process id of the rank at fault."""

class _Store(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes | None: ...
    def add(self, key: str, amount: int, /) -> int: ...

@final
class Call:
    ALL_REDUCE: ClassVar[Call]
    BROADCAST: ClassVar[Call]
    REDUCE: ClassVar[Call]
    ALL_GATHER: ClassVar[Call]
    REDUCE_SCATTER: ClassVar[Call]
    GATHER: ClassVar[Call]
    SCATTER: ClassVar[Call]
    ALL_TO_ALL: ClassVar[Call]
    SEND: ClassVar[Call]
    RECV: ClassVar[Call]
    RECV_ANY: ClassVar[Call]

@final
class Element:
    F16: ClassVar[Element]
    BF16: ClassVar[Element]
    F32: ClassVar[Element]
    F64: ClassVar[Element]
    I8: ClassVar[Element]
    I16: ClassVar[Element]
    I32: ClassVar[Element]
    I64: ClassVar[Element]
    U8: ClassVar[Element]
    U16: ClassVar[Element]
    U32: ClassVar[Element]
    U64: ClassVar[Element]
    BOOL: ClassVar[Element]
    F8E4M3FN: ClassVar[Element]
    F8E4M3FNUZ: ClassVar[Element]
    F8E5M2: ClassVar[Element]
    F8E5M2FNUZ: ClassVar[Element]
    F8E8M0FNU: ClassVar[Element]
    F4E2M1FNX2: ClassVar[Element]
    OTHER: ClassVar[Element]

@final
class Reduce:
    SUM: ClassVar[Reduce]
    PROD: ClassVar[Reduce]
    MIN: ClassVar[Reduce]
    MAX: ClassVar[Reduce]
    AVG: ClassVar[Reduce]
    AND: ClassVar[Reduce]
    OR: ClassVar[Reduce]
    XOR: ClassVar[Reduce]

@final
class Accesses:
    """The memory that a group's collectives use. They are numbered from 1, and count as complete in that order."""

    def claim(self, number: int, complete: int, accesses: Iterable[tuple[int, int, bool]]) -> int:
        """Records a collective's accesses and returns 0, unless one conflicts with a collective after ``complete``.

        It then reads no further access, records none, and returns that collective's number. An access is an address, a
        number of bytes, and whether they are written.
        """

@final
class Completions:
    def take(self) -> list[int]:
        """Waits for the tokens of operations that have ended. It returns none only after ``close``."""

    def close(self) -> None: ...

@final
class Operation:
    """It goes on if it is dropped. Its waits release the interpreter."""

    def wait(self) -> bool:
        """Whether it has succeeded. This starts a message's deadline, and runs signal handlers."""

    def wait_for(self, seconds: float) -> bool:
        """Whether it has ended, well or not. This starts no deadline, and runs no signal handler."""

    def is_finished(self) -> bool: ...
    def notify(self, completions: Completions, token: int) -> None:
        """Adds ``token`` to ``completions`` when it has ended. This takes the place of an earlier request."""

    def result(self) -> Any:
        """Waits, and raises its error or returns the sender, the gathered bytes or ``None``."""

@final
class Busy:
    def end(self) -> None: ...

@final
class Group:
    def subgroup(self, ranks: list[int], explain: _Explain) -> Group: ...
    def with_timeout(self, seconds: float | None) -> Group: ...
    def start(
        self,
        call: Call,
        element: Element,
        stream: int | None,
        source: list[_Piece] | None,
        target: list[_Piece],
        storages: object,
        attended: bool,
        reduction: Reduce | float | None = None,
        peer: int = 0,
        tag: int = 0,
        counts: tuple[list[int], list[int]] | None = None,
    ) -> Operation:
        """Starts a call on raw memory, which ``storages`` must own: they are held until the call has ended.

        Until then nothing else may write the memory, or read what the call writes. Neither can be checked.

        With no ``source`` the call is in place, and with a ``stream`` the memory is on a GPU. A float reduces to the
        sum times that. ``attended`` says that the caller will wait at once.
        """

    def run(
        self,
        call: Call,
        element: Element,
        source: list[_Piece] | None,
        target: list[_Piece],
        storages: object,
        reduction: Reduce | float | None = None,
        peer: int = 0,
        tag: int = 0,
    ) -> None:
        """As ``start`` on the host, and then a wait. A signal handler that raises aborts the group."""

    def barrier(self, attended: bool) -> Operation: ...
    def all_gather_bytes(self, data: bytes | bytearray, attended: bool) -> Operation: ...
    def refuse(self, reason: str) -> None: ...
    def abort(self, reason: str) -> None: ...
    def close(self) -> None: ...
    def in_progress(self) -> int: ...
    def rank(self) -> int: ...
    def endpoint(self) -> Endpoint: ...
    def layout_fingerprint(self) -> int: ...
    def failure(self) -> tuple[str, int | None] | None:
        """The kind of the group's failure and the rank at fault, if this rank knows of one."""

    def busy(self, label: str) -> Busy: ...
    def counters(self) -> tuple[int, float, list[tuple[int, int, list[_Rail]]]]:
        """The calls, the seconds of waiting, and each link's peer, repairs and rails."""

@final
class Endpoint:
    def __new__(cls, dead_after: float | None, port_of: Endpoint | None, explain: _Explain) -> Self:
        """With no ``dead_after``, the setting holds."""

    def handle(self) -> str: ...
    def group(self, epoch: int, handles: list[str], seconds: float | None, explain: _Explain) -> Group: ...

def join(
    store: _Store,
    loopback: bool,
    rank: int,
    size: int,
    seconds: float | None,
    dead_after: float | None,
    port_of: Endpoint | None,
    explain: _Explain,
) -> Group:
    """With no ``dead_after``, the setting holds."""

def sum_rows(element: Element, width: int, rows: bytes | bytearray, counts: list[int], divisor: int) -> bytearray:
    """Adds up each run of rows of ``width`` elements in order, on this thread, and divides its sum.

    ``counts`` are the lengths of the runs. A quotient of integers is exact, and rounded toward zero.
    """

def run_command(interpreter: list[str], args: list[str]) -> int: ...
