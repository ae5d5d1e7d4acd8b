"""What the program was doing when an error was raised, read from the error's traceback."""

from __future__ import annotations

import ast
import contextlib
import functools
import opcode
import sys
from types import FrameType, TracebackType
from typing import Iterator

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..frames import variables_of
from ..runtime import internals, stack
from ..runtime.call_sites import running_modules
from . import objects, operands, source
from .operands import Operand
from .source import Place

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.MatMult: "@", ast.Pow: "**"}


@contextlib.contextmanager
def examining(error: BaseException, outermost: BaseException) -> Iterator[FailedCall]:
    """`outermost` is the error itself, or one that a library has raised from it."""
    with internals.modes.unobserved():
        yield FailedCall(error, outermost)


def places_in(traceback: TracebackType | None) -> list[Place]:
    """Innermost first."""
    places = []
    while traceback is not None:
        places.append(Place(traceback.tb_frame, traceback.tb_lineno, traceback.tb_lasti))
        traceback = traceback.tb_next
    return places[::-1]


def op_at(place: Place) -> str | None:
    operation = source.running_at(place).operation
    if isinstance(operation, ast.Call):
        return getattr(operation.func, "attr", None) or getattr(operation.func, "id", None)
    if isinstance(operation, ast.BinOp) and type(operation.op) in _SIGNS:
        return f"the operator {_SIGNS[type(operation.op)]}"
    return None


class FailedCall:
    def __init__(self, error: BaseException, outermost: BaseException) -> None:
        passed = [*places_in(error.__traceback__), *places_in(outermost.__traceback__)]
        # contextlib's frame would tie this object, and all that the explainer has seen, into a cycle.
        callers = [frame for frame in stack.frames() if not stack.is_standard(frame.f_code.co_filename)]
        running = list(map(Place.of, callers))
        first_of_each: dict[FrameType, Place] = {}
        for place in (*passed, *running):
            if not stack.is_own(place.site.file):
                first_of_each.setdefault(place.frame, place)
        self.places = list(first_of_each.values())  # innermost first, and on to those that are still running
        self.frames = list(first_of_each)
        self.programs_places = [place for place in self.places if not stack.is_plumbing(place.site.file)]
        # An error may be shown long after it was caught, as in an exception group.
        self.has_gone_on = outermost is not sys.exc_info()[1] and outermost is not getattr(sys, "last_value", None)
        catcher = passed[-1].frame if passed and passed[-1].frame.f_lasti != passed[-1].instruction else None
        left = {place.frame for place in passed} - {catcher}
        self.unchanged_frames = [frame for frame in self.frames if frame in left or not self.has_gone_on]

    @functools.cached_property
    def innermost_line(self) -> Place:
        """The innermost place whose source can be read."""
        return next((place for place in self.places if place.site.source()), self.places[0])

    @property
    def is_raised_by_torch(self) -> bool:
        """Or by other compiled code, which leaves no frame either."""
        innermost = self.places[0]
        is_a_raise = innermost.frame.f_code.co_code[innermost.instruction] == opcode.opmap["RAISE_VARARGS"]
        return stack.is_torchs(innermost.site.file) or not is_a_raise

    @functools.cached_property
    def modules(self) -> list[Module]:
        """Those with a method on the stack, innermost first."""
        return list({id(module): module for module, _ in running_modules(self.frames)}.values())

    @functools.cached_property
    def forward_frames(self) -> list[FrameType]:
        """Those within the outermost call of a module."""
        calls = [at for at, frame in enumerate(self.frames) if frame.f_code is internals.modules.CALL_CODE]
        return self.frames[: calls[-1] + 1] if calls else []

    @functools.cached_property
    def backward_frame(self) -> FrameType | None:
        return next(filter(internals.frames.is_starting_backward, self.frames), None)

    @functools.cached_property
    def stepping(self) -> Optimizer | None:
        """The optimizer in whose own work it failed, and not in a closure that it has called."""
        for frame in self.frames:
            if frame is self.backward_frame or frame in self.forward_frames[-1:]:
                return None
            owner = objects.named(frame, "self") if frame.f_code.co_name == "step" else None
            if issubclass(type(owner), Optimizer):
                return owner
        return None

    @functools.cached_property
    def torchs_frames(self) -> list[FrameType]:
        """Those within the program's innermost line."""
        end = self.places.index(self.programs_places[0]) if self.programs_places else len(self.frames)
        return self.frames[:end]

    @functools.cached_property
    def layer(self) -> Module | None:
        """The innermost module, if it is one of torch's own and none of the program's code runs within it."""
        frame = self._layers_frame
        return None if frame is None else next((module for module, _ in running_modules([frame])), None)

    @functools.cached_property
    def operands(self) -> list[Operand]:
        """The tensors that torch's function or layer was given, or else those on the program's line."""
        entry = self._layers_frame or self._functional_frame
        given = operands.arguments_of(entry) if entry is not None else []
        return given or (
            self.as_they_were(operands.of_operation(self.programs_places[0])) if self.programs_places else []
        )

    def as_they_were(self, on_the_line: list[Operand]) -> list[Operand]:
        """Without those on the program's innermost line that may be other tensors by now."""
        place = self.programs_places[0]
        if place.frame in self.unchanged_frames:
            return on_the_line
        return [
            each for each in on_the_line if each.name.isidentifier() and not source.may_bind_again(place, each.name)
        ]

    @property
    def op(self) -> str | None:
        """As the program knows it."""
        if self._functional_frame is not None and self.layer is None:
            return self._functional_frame.f_code.co_name
        if self.layer is not None:
            return type(self.layer).__name__
        return op_at(self.programs_places[0]) if self.programs_places else None

    @property
    def is_in_a_backward_formula(self) -> bool:
        """And not in a hook, a custom function or a checkpoint's second forward pass."""
        return self.backward_frame in self.torchs_frames and self.layer is None

    def inputs_of_the_model(self) -> list[Tensor]:
        """The tensors that the outermost module was called with, and not those within its arguments."""
        given = variables_of(self.forward_frames[-1]) if self.forward_frames else {}
        values = [*given.get("args", given.get("input", ())), *given.get("kwargs", {}).values()]
        return [value for value in values if type(value) is Tensor and not getattr(value, "is_nested", False)]

    def roots_of_backward(self) -> list[Tensor]:
        given = [] if self.backward_frame is None else operands.arguments_of(self.backward_frame)
        return [operand.tensor for operand in given]

    @property
    def _functional_frame(self) -> FrameType | None:
        within = [frame for frame in self.torchs_frames if frame.f_code.co_filename == stack.FUNCTIONAL]
        return within[-1] if within else None

    @property
    def _layers_frame(self) -> FrameType | None:
        calls = (frame for frame in self.torchs_frames if frame.f_code.co_name == "forward")
        return next((frame for frame in calls if stack.is_torchs(frame.f_code.co_filename)), None)
