"""The public functions. torch is imported on first use, so that the command line starts without it."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterable, TypeVar, cast

from .state import policy
from .state.blocks import Scope
from .state.flags import flags
from .state.policy import FiniteLevel, Policy
from .state.report import Report

if TYPE_CHECKING:
    from .scanning.result import Scan
    from .skips.block import Skipping

F = TypeVar("F", bound=Callable[..., Any])


def _with_flags_as_defaults(function: F) -> F:
    @functools.wraps(function)
    def with_flags(*args: Any, **passed: Any) -> Any:
        return function(*args, **{**flags.arguments, **passed})

    return cast(F, with_flags)


@_with_flags_as_defaults
def enable(*, strict: bool = False, skip: Iterable[str] = (), wait: bool = True, finite: str | None = None) -> Report:
    """Guard every thread of this process. Calling it again replaces the settings and starts a new report.

    strict: raise UnsafeCallError instead of running a known-bad call in tiles or on the CPU.
    skip: names of rules or families to leave alone; `torchguard rules` lists them.
    wait: if False, never sync with the GPU. Bad data there ends the run as it would unguarded, and is then explained.
    finite: "step" or "op", to raise NonFiniteError before NaN or inf reaches the weights, naming its module or op.
    """
    settings, report = _settings(strict, skip, wait, finite), Report()
    settings = dataclasses.replace(settings, locate=flags.locate, reports=(report, *flags.reports))
    lifecycle = _lifecycle()
    lifecycle.start(settings)
    previous, policy.default = policy.default, settings
    if previous is not None:
        lifecycle.stop(previous)
    return report


def disable() -> None:
    """Undo `enable()`. The hooks stay and pass calls through, so this is safe while other threads run torch."""
    previous, policy.default = policy.default, None
    if previous is not None:
        _lifecycle().stop(previous)
    if _Imported.lifecycle is not None:
        _Imported.lifecycle.release()


def uninstall() -> None:
    """Disable, and remove the hooks. Call it only while no other thread runs torch."""
    disable()
    if _Imported.lifecycle is not None:
        _Imported.lifecycle.remove()


@_with_flags_as_defaults
def guard(
    *,
    strict: bool = False,
    skip: Iterable[str] = (),
    locate: bool = False,
    wait: bool = True,
    finite: str | None = None,
) -> Scope[Report]:
    """Guard this thread or task, as a `with` block or a decorator. The innermost block's settings apply.

    strict, skip, wait, finite: as for `enable`.
    locate: probe the GPU after every call and line, and raise KernelError where a kernel fails. Slow.
    """
    if _is_in_fullgraph():
        return _fullgraph().guard()  # type: ignore[no-any-return]
    return _Guard(dataclasses.replace(_settings(strict, skip, wait, finite), locate=_flag("locate", locate)))


def paused() -> Scope[None]:
    """Turn checks and fallbacks off for this thread or task, as a `with` block or a decorator."""
    return _fullgraph().paused() if _is_in_fullgraph() else _Pause()


def skipping(limit: int = 10) -> Skipping:
    """A reusable `with` block that guards a step, and skips it if its batch is bad and skipping is safe.

    limit: how many steps in a row may be skipped.
    """
    _require_whole_number("limit", limit, least=0)
    _import_torch()
    _lifecycle()
    from . import skips

    return skips.feature.new_block(limit, _guard_as_around)


def scan(loader: Any, step: Callable[[Any], Any], *, quick: bool = False, limit: int = 1000) -> Scan:
    """Go through a DataLoader once, guarded and without gradients, and find every sample that makes `step` fail.

    step: takes a batch, and returns its loss.
    quick: run the step only on batches that hold a value or a length outside those that have passed.
    limit: stop at this many bad samples.
    """
    if not callable(step):
        raise TypeError(f"step must be a function that takes a batch and returns its loss, not {type(step).__name__}")
    _require_whole_number("limit", limit, least=1)
    around, is_quick = policy.enclosing(), _flag("quick", quick)
    with guard(strict=around.strict, skip=around.skip, locate=False, wait=True, finite=None):
        from . import scanning

        return scanning.scan(loader, step, is_quick, limit)


def describe(tensor: Any) -> str:
    """What a bug report needs to say of a tensor, or of each in a batch: its metadata, range, and NaN and inf.

    Under finite="op" it also says where a NaN or inf came from.
    """
    _import_torch()
    from . import features
    from .messages import describe

    with paused():
        return describe.describe(tensor, features.explain_tensor)


def check_indices(values: Any, size: int, *, ignore: int | None = None, name: str = "index") -> None:
    """Ahead of a custom kernel: require that each value lies in [0, size) or equals `ignore`.

    With the guard off it does nothing. `name` is what the message calls the tensor.
    """
    if _Imported.lifecycle is not None:
        _Imported.lifecycle.check_indices(values, size, ignore, name)


class _Guard(Scope[Report]):
    def __init__(self, settings: Policy) -> None:
        self._settings, self._report = settings, Report()

    def _for_this_call(self) -> ContextManager[Any]:
        return _fullgraph().guard() if _is_in_fullgraph() else self

    def _open(self) -> tuple[Policy, Report]:
        reports = tuple(dict.fromkeys((self._report, *policy.enclosing().reports, *flags.reports)))
        locate = self._settings.locate or policy.is_locating()
        settings = dataclasses.replace(self._settings, locate=locate, reports=reports)
        _lifecycle().start(settings)
        return settings, self._report

    def _close(self, settings: Policy | None, error: BaseException | None) -> None:
        assert settings is not None
        _lifecycle().stop(settings, error)


def _guard_as_around() -> Scope[Report]:
    around = policy.enclosing()
    is_guarded = bool(around.reports)
    return _Guard(dataclasses.replace(around, locate=False)) if is_guarded else guard()


class _Pause(Scope[None]):
    def _for_this_call(self) -> ContextManager[Any]:
        return _fullgraph().paused() if _is_in_fullgraph() else self

    def _open(self) -> tuple[None, None]:
        return None, None


def _is_in_fullgraph() -> bool:
    """Whether Dynamo is tracing this call, and may not break the graph to open a real block."""
    return "torch" in sys.modules and _fullgraph().is_being_traced()


def _fullgraph() -> Any:
    from .runtime import fullgraph

    return fullgraph


class _Imported:
    lifecycle: Any = None  # until the guard is first turned on there is nothing to undo, and no need for torch


def _lifecycle() -> Any:
    from . import lifecycle

    _Imported.lifecycle = lifecycle
    return lifecycle


def _settings(strict: bool, skip: Iterable[str], wait: bool, finite: str | None) -> Policy:
    _import_torch()
    from . import rules
    from .runtime.installed import require_dispatcher_hooks

    if finite is not None and finite not in ("step", "op"):
        raise ValueError(f'finite must be None, "step" or "op", not {finite!r}')
    level = None if finite is None else FiniteLevel(finite)
    settings = Policy(_flag("strict", strict), rules.expand_names(skip), wait=_flag("wait", wait), finite=level)
    if level:
        require_dispatcher_hooks(f"finite={finite!r}")
    if not settings.wait:
        require_dispatcher_hooks("wait=False")
    return settings


def _import_torch() -> None:
    """Before any module that needs it: under `torchguard run`, importing torch enables the guard and imports them."""
    importlib.import_module("torch")


def _require_whole_number(name: str, value: int, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


def _flag(name: str, value: bool) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def read_the_environment() -> None:
    flags.read_run_options()
    if flags.read_variable():
        enable()
