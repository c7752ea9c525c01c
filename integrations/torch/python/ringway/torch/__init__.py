"""The PyTorch back end. Import this to catch its errors by class, or if PyTorch's loading of plugins is off."""

from ringway._plugin import register as _register
from ringway.torch._errors import Error

__all__ = ["Error"]

_register()
