"""PyTorch's store, as the rendezvous."""

import ipaddress
import time

import torch.distributed as dist

# How long ranks wait to hear that all of them are on loopback. A rank that gives up listens on every interface,
# which works with the other ranks too.
_POLL_SECONDS = 10.0


class Store:
    """What ringway asks of a store. It is called from another thread, and only while the job starts.

    No key is ever removed: one that went between the two steps of ``get`` would be waited for until the timeout.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)


def all_on_loopback(store: dist.Store, rank: int, size: int, seconds: float) -> bool:
    """Whether every rank reaches the store over loopback.

    One rank cannot tell alone: the store listens on every interface, and ranks on its own host often say ``localhost``.
    """
    outsider, insiders = f"ringway/outsider/{size}", [f"ringway/insider/{size}/{one}" for one in range(size)]
    if not _is_on_loopback(store):
        store.set(outsider, "")
        return False
    store.set(insiders[rank], "")
    deadline, pause = time.monotonic() + min(seconds, _POLL_SECONDS), 0.0005
    while not store.check([outsider]) and time.monotonic() < deadline:
        if store.check(insiders):
            return True
        time.sleep(pause := min(2 * pause, 0.05))
    return False


def _is_on_loopback(store: dist.Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return False
    try:
        return ipaddress.ip_address(store.host).is_loopback
    except ValueError:
        return store.host.lower() == "localhost"
