"""`skipping()`: swallows the error of a bad batch, unless going on would do harm."""

from __future__ import annotations

import contextvars
from traceback import walk_tb
from types import TracebackType
from typing import Any, Callable, ContextManager

import torch

from ..errors import InvalidInputError, NonFiniteError
from ..explain import modules
from ..explain.notes import add_note
from ..explain.text import first_line
from ..runtime import device, job, stack
from ..state import policy
from ..state.faults import attempt
from ..state.log import logger
from .finite import search

_open: contextvars.ContextVar[tuple[ContextManager[Any], ...]] = contextvars.ContextVar(
    "torchguard.skipping", default=()
)


class Skipping:
    def __init__(self, limit: int, guard: Callable[[], ContextManager[Any]]) -> None:
        self._limit, self._guard, self._in_a_row = limit, guard, 0

    def __enter__(self) -> None:
        block = self._guard()
        block.__enter__()
        _open.set((*_open.get(), block))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        *outer, block = _open.get()
        _open.set(tuple(outer))
        block.__exit__(kind, error, traceback)
        if error is None:
            self._in_a_row = 0
        refusal = _refusal_behind(error)
        if error is None or refusal is None:
            return False
        with policy.own_work(), device.waits_allowed():
            models = attempt(lambda: _models_of_the_step(traceback)) or []
            objection = self._objection(models)
        if objection:
            add_note(error, f"torchguard: this batch was not skipped, because {objection}.")
            return False
        self._in_a_row += 1
        if isinstance(refusal, NonFiniteError):
            attempt(lambda: _drop_bad_gradients(models))
        sample = next(
            (line.strip() for line in str(refusal).splitlines() if line.startswith(("  sample ", "  batch "))), ""
        )
        logger.warning(
            "torchguard skipped a batch: %s%s", first_line(refusal), f" ({' '.join(sample.split())})" * bool(sample)
        )
        return True

    def _objection(self, models: list[torch.nn.Module]) -> str | None:
        if job.has_other_ranks():
            return "one rank of a distributed job must not skip alone: the ranks would run a step apart"
        if torch.cuda.is_initialized() and device.is_dead():
            return "the GPU context is lost"
        for model in models:
            for name, _ in (*search.bad_parameters(model), *search.bad_buffers(model)):
                return f"{type(model).__name__}.{name} is already NaN or inf, and skipping would not mend it"
        if self._in_a_row >= self._limit:
            return f"{self._limit} in a row were skipped before it, which is the limit"
        return None


def _refusal_behind(error: BaseException | None) -> BaseException | None:
    """A library may raise an error of its own in answer to ours."""
    seen = set()
    while isinstance(error, Exception) and id(error) not in seen:
        if isinstance(error, (InvalidInputError, NonFiniteError)):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None


def _models_of_the_step(traceback: TracebackType | None) -> list[torch.nn.Module]:
    """Those that the block's code can reach. The step's frames have left the stack, but are in the traceback."""
    frames = [*(frame for frame, _ in walk_tb(traceback)), *stack.frames()]
    return list({id(model): model for model in modules.models_in(frames)}.values()) or modules.all_models()


def _drop_bad_gradients(models: list[torch.nn.Module]) -> None:
    """The skip has jumped over the step's `zero_grad()`, and the next backward pass would add to these."""
    for model in models:
        if any(search.is_bad(parameter.grad) for parameter in model.parameters()):
            model.zero_grad()
