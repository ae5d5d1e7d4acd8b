"""Guards PyTorch ops at run time: readable errors for bad data, and fallbacks for calls that torch gets wrong."""

from . import api as _api
from .api import describe, disable, enable, guard, paused, uninstall
from .errors import FallbackWarning, GuardError, InvalidInputError, KernelError, UnsafeCallError
from .report import Report

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning",
    "GuardError",
    "InvalidInputError",
    "KernelError",
    "Report",
    "UnsafeCallError",
    "describe",
    "disable",
    "enable",
    "guard",
    "paused",
    "uninstall",
]

_api.enable_from_environment()
