"""The PyTorch back end. Import this for its errors and functions, or if PyTorch's loading of plugins is off."""

# Importing PyTorch may import the modules below, so it must not happen inside one of them.
import torch as _torch  # noqa: F401

from ringway._plugin import register as _register
from ringway.torch._errors import Culprit, Error
from ringway.torch._functions import Counters, LinkCounters, RailCounters, busy, counters, layout_fingerprint

__all__ = ["Counters", "Culprit", "Error", "LinkCounters", "RailCounters", "busy", "counters", "layout_fingerprint"]

_register()
