"""The public functions. torch is imported on first use, so that the command line starts without it."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Iterable

from . import policy
from .blocks import Scope
from .report import Report

if TYPE_CHECKING:
    import torch


def enable(*, strict: bool = False, skip: Iterable[str] = ()) -> Report:
    """Guard every thread of this process. Calling it again replaces the settings and starts a new report.

    strict: raise UnsafeCallError instead of running a known-bad call in tiles or on the CPU.
    skip: names of rules or families to leave alone; `torchguard rules` lists them.
    """
    _import_torch()
    from . import hooks, rules

    report = Report()
    locate = policy.default is not None and policy.default.locate  # set only by `torchguard run --locate`
    settings = policy.Policy(_flag("strict", strict), rules.expand_names(skip), locate, (report,))
    hooks.install(settings)
    policy.default = settings
    return report


def disable() -> None:
    """Undo `enable()`. The hooks stay and pass calls through, so this is safe while other threads run torch."""
    policy.default = None


def uninstall() -> None:
    """Disable, and remove the hooks. Call it only while no other thread runs torch."""
    disable()
    if f"{__package__}.hooks" in sys.modules:
        from . import hooks

        hooks.remove()


def guard(*, strict: bool = False, skip: Iterable[str] = (), locate: bool = False) -> Scope[Report]:
    """Guard this thread or task, as a `with` block or a decorator. The innermost block's settings apply.

    strict, skip: as for `enable`.
    locate: probe the GPU after every call and line, and raise KernelError where a kernel fails. Slow.
    """
    _import_torch()
    from . import rules

    return _Guard(_flag("strict", strict), rules.expand_names(skip), _flag("locate", locate))


def paused() -> Scope[None]:
    """Turn checks and fallbacks off for this thread or task, as a `with` block or a decorator."""
    return _Pause()


def describe(tensor: torch.Tensor) -> str:
    """Everything needed to report a tensor in a bug: its metadata, range, and counts of NaN and inf."""
    _import_torch()
    from .explain import describe

    with paused():
        return describe.describe(tensor)


class _Guard(Scope[Report]):
    def __init__(self, strict: bool, skip: frozenset[str], locate: bool) -> None:
        self._strict, self._skip, self._locate = strict, skip, locate
        self._report = Report()

    def _open(self) -> tuple[policy.Policy, Report]:
        from . import hooks
        from .hooks import locate

        reports = tuple(dict.fromkeys((self._report, *policy.enclosing_reports())))
        settings = policy.Policy(self._strict, self._skip, self._locate or policy.is_locating(), reports)
        hooks.install(settings)
        if self._locate:
            locate.start(settings)
        return settings, self._report

    def _close(self, error: BaseException | None) -> None:
        from .explain import kernel_errors
        from .hooks import locate

        if self._locate:
            locate.stop(error)
        if error is not None and not policy.is_locating():
            kernel_errors.add_note(error)


class _Pause(Scope[None]):
    def _open(self) -> tuple[None, None]:
        return None, None


def _import_torch() -> None:
    """Before any module that needs it: under `torchguard run`, importing torch enables the guard and imports them."""
    importlib.import_module("torch")


def _flag(name: str, value: bool) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def enable_from_environment() -> None:
    setting = os.environ.get("TORCHGUARD") or "0"
    if setting not in ("0", "1", "strict"):
        raise ValueError(f"TORCHGUARD is {setting!r}. Valid values: 1 (on), strict (on, no fallbacks) and 0 (off).")
    if setting != "0":
        enable(strict=setting == "strict")
