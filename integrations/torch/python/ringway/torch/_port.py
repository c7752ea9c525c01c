"""The one port, and the one control thread, that all jobs of this process share while any of them is open."""

import os
import weakref

from ringway import _native

# A port is opened with the settings that these begin with, so a job with other values needs another.
_SETTINGS = ("RINGWAY_", "GLOO_SOCKET_", "NCCL_")
_endpoints: "weakref.WeakValueDictionary[object, _native.Endpoint]" = weakref.WeakValueDictionary()


def shared() -> _native.Endpoint | None:
    """An endpoint at that port, if it is open."""
    return _endpoints.get(_key())


def share(endpoint: _native.Endpoint) -> _native.Endpoint:
    """Offers the port of ``endpoint`` to later jobs. The result must be held for as long as the port is in use."""
    return _endpoints.setdefault(_key(), endpoint)


def _key() -> object:
    return os.getpid(), frozenset(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
