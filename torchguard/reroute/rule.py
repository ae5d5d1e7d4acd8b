"""Declaring a rule for valid calls that torch gets wrong: a class that measures an op's calls."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ..runtime import internals
from ..runtime.calls import Rule
from ..runtime.installed import BUILD
from ..runtime.releases import Backend
from . import known_bugs, table
from .known_bugs import KnownBug
from .sizes import Sizes


def reroutes(name: str, ops: str, **options: Any) -> Callable[[type[Sizes]], FallbackRule]:
    """Declare a rule for valid calls. Its bugs are the rows of the table that bear its name."""
    return lambda sizes: FallbackRule(name, ops, sizes, **options)


@functools.lru_cache(maxsize=None)
def rows_for_this_torch() -> list[KnownBug]:
    return known_bugs.applying(table.KNOWN_BUGS, BUILD)


class FallbackRule(Rule):
    """Its options:

    recovers: add a rerun on the CPU when the GPU's solver fails.
    inner: the op is a kernel that a hooked op calls, and that compiled code or a function transform calls directly.
    only_compiled: hook it only once a compiler is loaded, so that eager code does not pay twice.
    only_above_autograd: a hook below autograd would also slow its calls on a device that needs none.
    is_counted: its calls count as checks. Those of an inner op never do.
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
        only_above_autograd: bool = False,
        is_counted: bool = True,
        escapes_in_graphs: bool = False,
    ) -> None:
        super().__init__(name, ops, sizes)
        self.sizes, self.recovers, self.inner = sizes, recovers, inner or only_compiled
        self.only_above_autograd, self.escapes_in_graphs = only_above_autograd, escapes_in_graphs
        self.is_counted = is_counted and not self.inner
        self.waits_for_import = internals.inductor.COMPILERS if only_compiled else ()

    @property
    def bugs(self) -> list[KnownBug]:
        rows = (row for row in rows_for_this_torch() if row.rule == self.name)
        rows = (row for row in rows if not row.forms or self.sizes.form in row.forms)
        return [row for row in rows if self.sizes.is_backward_kernel or not (self.inner and row.backward)]

    @property
    def thresholds(self) -> dict[str, float]:
        """For each measure, the least value at which some row applies."""
        rows = self.bugs
        return {row.measure: min(other.at for other in rows if other.measure == row.measure) for row in rows}

    def concerns(self, on_cpu: bool) -> bool:
        recovers = self.recovers and not on_cpu and BUILD.backend is not Backend.CPU
        return recovers or any(bug.on_cpu == on_cpu for bug in self.bugs)

    def is_needed(self) -> bool:
        return self.concerns(on_cpu=False) or self.concerns(on_cpu=True)

    @property
    def above_autograd(self) -> bool:  # type: ignore[override]
        return not self.inner

    @property
    def below_autograd(self) -> bool:  # type: ignore[override]
        """Inference mode and compiled code skip the hook above."""
        if self.only_above_autograd:
            return False
        return self.inner or self.recovers or not all(bug.backward for bug in self.bugs)
