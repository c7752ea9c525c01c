"""Tells PyTorch of the back end, and obeys ``RINGWAY_REPLACE_GLOO``.

Every ``import torch`` runs this, and would fail if it did. So unless the switch is on, it loads nothing else of ours until
a group is made.
"""

import os
from typing import Any

NAME = "ringway"
SWITCH = "RINGWAY_REPLACE_GLOO"
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def register() -> None:
    import torch.distributed as dist

    replaces_gloo = _is_switch_on()
    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    if not hasattr(dist.Backend, "_ensure_backend_registered"):
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    if replaces_gloo:
        replace_gloo()


def replace_gloo() -> None:
    import torch

    try:
        from ringway.torch import _switch

        _switch.apply()
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        text = f"{SWITCH} is on, but ringway cannot replace Gloo in PyTorch {torch.__version__}: {error}"
        raise RuntimeError(f"{text}\n  unset {SWITCH}, or install a ringway that supports this PyTorch") from error


def setting(name: str) -> str:
    """A variable's value, without the spaces and quotes that the library also ignores."""
    return os.environ.get(name, "").strip().strip("\"'").strip()


def _is_switch_on() -> bool:
    value = setting(SWITCH).lower()
    if value and value not in _ON + _OFF:
        raise ValueError(f"{SWITCH} is {os.environ[SWITCH]!r}, but must be one of {', '.join(_ON + _OFF)}")
    return value in _ON


def _create(options: Any, backend_options: object) -> Any:
    """Like Gloo, this ignores ``pg_options``, which may be meant for another back end of a device map."""
    from ringway.torch._creation import create

    return create(options, NAME)


class _Plugins(dict[str, Any]):
    """Before PyTorch 2.14, a ``"cpu:gloo"`` group gets no default back end if ``keys`` lists any plugin."""

    def keys(self) -> Any:
        return [name for name in self if name != NAME.upper()]
