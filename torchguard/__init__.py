"""Guards PyTorch ops at run time: readable errors for bad data, and fallbacks for calls that torch gets wrong."""

from . import api as _api
from .api import check_indices, describe, disable, enable, guard, paused, scan, skipping, uninstall
from .errors import FallbackWarning, GuardError, InvalidInputError, KernelError, NonFiniteError, UnsafeCallError
from .state.report import Report
from .version import __version__ as __version__

__all__ = [
    "FallbackWarning",
    "GuardError",
    "InvalidInputError",
    "KernelError",
    "NonFiniteError",
    "Report",
    "UnsafeCallError",
    "check_indices",
    "describe",
    "disable",
    "enable",
    "guard",
    "paused",
    "scan",
    "skipping",
    "uninstall",
]


def load_ipython_extension(shell: object) -> None:
    """`%load_ext torchguard`."""
    enable()


def unload_ipython_extension(shell: object) -> None:
    disable()


_api.read_the_environment()
