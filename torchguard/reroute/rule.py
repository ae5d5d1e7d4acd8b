"""Turns a class that measures an op's calls into a rule, which lets the ordinary ones through."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Hashable

import torch

from ..explain.invocation import Invocation
from ..runtime import internals, stack
from ..runtime.calls import Args, Call, Handler, Options, Rule, policy_for_gpu_call
from ..runtime.installed import BUILD, HAS_DISPATCHER_HOOKS
from ..runtime.releases import Backend
from ..runtime.tensors import Outline
from ..state import faults, policy
from ..state.policy import blocks
from . import limits, table
from .limits import Limit, Outcome
from .sizes import Sizes

_SILENT = (Outcome.WRONG, Outcome.WRONG_GRADIENT, Outcome.ERROR_OR_WRONG)
_MOST_KEYS = 1024  # for each op; a cache that grows with every token gives new ones without end


def reroutes(name: str, ops: str, **options: Any) -> Callable[[type[Sizes]], LimitRule]:
    """Declare a rule for valid calls. Its limits are the rows of the table that bear its name."""
    return lambda sizes: LimitRule(name, ops, sizes, **options)


@functools.lru_cache(maxsize=None)
def rows_for_this_torch() -> list[Limit]:
    return limits.applying(table.LIMITS, BUILD)


class LimitRule(Rule):
    """Its options:

    recovers: add a rerun on the CPU when the GPU's solver fails.
    inner: the op is a kernel that a hooked op calls, and that compiled code or a function transform calls directly.
    only_compiled: hook it only once a compiler is loaded, so that eager code does not pay twice.
    escapes_in_graphs: under `torch.func`, or a backend that generates no code, its kernel is reached past the hook.
        A hook on that kernel would slow every model, so such a call gets only a warning.
    """

    checks_values = False

    def __init__(
        self,
        name: str,
        ops: str,
        sizes: type[Sizes],
        *,
        recovers: bool = False,
        inner: bool = False,
        only_compiled: bool = False,
        escapes_in_graphs: bool = False,
    ) -> None:
        super().__init__(name, ops, sizes)
        self.sizes, self.recovers, self.inner = sizes, recovers, inner or only_compiled
        self.escapes_in_graphs = escapes_in_graphs
        self.waits_for_import = internals.inductor.COMPILERS if only_compiled else ()

    @property
    def limits(self) -> list[Limit]:
        rows = (row for row in rows_for_this_torch() if row.rule == self.name)
        rows = (row for row in rows if not row.forms or self.sizes.form in row.forms)
        return [row for row in rows if self.sizes.is_backward_kernel or not (self.inner and row.backward)]

    def is_needed(self) -> bool:
        return BUILD.backend is not Backend.CPU and (self.recovers or bool(self.limits))

    @property
    def above_autograd(self) -> bool:  # type: ignore[override]
        return not self.inner

    @property
    def below_autograd(self) -> bool:  # type: ignore[override]
        """Inference mode and compiled code skip the hook above."""
        return self.inner or self.recovers or not all(limit.backward for limit in self.limits)

    def watch_for_escapes(self, source: str) -> Handler | None:
        rows = [row for row in self.limits if row.outcome in _SILENT]
        if not (self.escapes_in_graphs and rows):
            return None
        floor = min(row.at for row in rows)  # they all measure the elements

        def exceeded(args: Args, kwargs: Options) -> tuple[Limit, Outline] | None:
            shape = _shape_in_this_call(args[0])
            if math.prod(shape) < floor or not _is_left_uncompiled():
                return None
            outline: Any = Outline(shape, args[0].dtype, args[0].device)
            sizes = self.sizes(outline, *args[1:], **kwargs)
            sizes.args = args
            return next(((row, outline) for row in rows if row.is_exceeded(sizes)), None)

        def watch(args: Args, kwargs: Options) -> None:
            active = policy_for_gpu_call() if _is_compiled_or_transformed() else None
            if active is None or self.name in active.skip:
                return
            if found := faults.attempt(lambda: exceeded(args, kwargs), f"measuring a call for {self.name}"):
                from .detour import warn_of_escape

                warn_of_escape(active, found[0], Invocation(source, self.argument_names, found[1:], {}))

        return watch

    def bind(self, call: Call) -> Handler:
        name, measured, rows, is_counted = self.name, self.sizes, self.limits, not self.inner
        least = {row.measure: min(each.at for each in rows if each.measure == row.measure) for row in rows}
        floors, always = tuple(least.items()), self.recovers

        # Most rules need only the size of their first argument, and then no object is made.
        by_size_alone = set(least) == {"elements"} and measured.elements is Sizes.elements and not always
        size_floor, running_node = least.get("elements", 0) if by_size_alone else 0, internals.autograd.running_node
        key_of = measured.key_of if HAS_DISPATCHER_HOOKS else None  # only it has checked the types
        ordinary: set[Hashable] = set()

        def handle(args: Args, kwargs: Options) -> Any:
            open_blocks = blocks.get()
            active = policy_for_gpu_call() if running_node() else open_blocks[-1][1] if open_blocks else policy.default
            if active is None or name in active.skip:
                return call(*args, **kwargs)
            if is_counted:
                active.count_check(name)
            is_plainly_ordinary = key_of(*args) in ordinary if key_of else size_floor and args[0].numel() < size_floor
            if is_plainly_ordinary or not (always or is_near_a_limit(args, kwargs)):
                return call(*args, **kwargs)
            from .detour import Detour

            with internals.modes.no_torch_function():
                return Detour(self, rows, call, active, args, kwargs).serve()

        def is_near_a_limit(args: Args, kwargs: Options) -> bool:
            try:
                sizes = measured(*args, **kwargs)
                for measure, floor in floors:
                    if getattr(sizes, measure) >= floor:
                        return True
            except Exception as error:
                faults.absorb(error, f"measuring a call for {name}")
                return False
            if key_of:
                if len(ordinary) >= _MOST_KEYS:
                    ordinary.clear()
                ordinary.add(key_of(*args))
            return False

        return handle


def _shape_in_this_call(tensor: torch.Tensor) -> list[int]:
    """A size that depends on data counts as 0."""
    return [0] if tensor.is_nested else [internals.inductor.value_in_this_call(size) or 0 for size in tensor.shape]


def _is_compiled_or_transformed() -> bool:
    return internals.dispatch.is_traced_by_a_compiler() or bool(internals.modes.transforms_are_active())


def _is_left_uncompiled() -> bool:
    """Whether such a call will run torch's kernel: under `torch.func`, or with a backend such as aot_eager."""
    if not internals.dispatch.is_traced_by_a_compiler():
        return True
    modules = {frame.f_globals.get("__name__") for frame in stack.frames()}
    return internals.dynamo.BACKEND_WRAPPER in modules and internals.inductor.MODULE not in modules
