"""`finite="op"`: the dispatch mode that puts each op on the tape."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import threading
from typing import Any, Callable, Iterator

import torch

from ...runtime import device, internals, origin, stack
from ...runtime.calls import Args, current_policy
from ...runtime.installed import BUILD, HAS_DISPATCHER_HOOKS
from ...runtime.patching import Patches
from ...runtime.tensors import tensors_in
from ...state.faults import absorb
from ...state.policy import FiniteLevel, Policy
from . import eager, tape
from .tape import OpCall, Tape, Writer


class _Treatment(enum.Enum):
    TAPE = enum.auto()
    OVERWRITES_SELF = enum.auto()  # its first argument is no input
    UNINITIALISED = enum.auto()  # its result is
    SKIP = enum.auto()


@functools.lru_cache(maxsize=None)
def _treatment_of(op: Any) -> _Treatment:
    if not internals.dispatch.is_overload(op):  # a higher-order op
        return _Treatment.SKIP
    name = op.overloadpacket.__name__
    # The optimizers' ops would cost a launch for each parameter, and a collective's result is not there yet.
    if name.startswith(("_foreach", "_fused_adam", "_fused_sgd", "_amp_")) or "c10d" in op.namespace:
        return _Treatment.SKIP
    if "empty" in name or name.startswith("resize"):
        return _Treatment.UNINITIALISED
    if op.is_view or name in ("_unsafe_view", "set_", "record_stream", "detach_"):
        return _Treatment.SKIP
    if name in ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"):
        return _Treatment.OVERWRITES_SELF
    return _Treatment.TAPE


class _Mode(internals.modes.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, onto: Tape) -> None:
        super().__init__()
        self._tape = onto

    @internals.dynamo.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, treatment = kwargs or {}, _treatment_of(op)
        has_company = internals.modes.dispatch_mode_count() > 0  # this mode is off the stack while it runs
        if has_company and internals.modes.is_tracing():
            return op(*args, **kwargs)
        if treatment is _Treatment.SKIP or not _is_taping():
            if args and type(args[0]) is torch.nn.Parameter:
                _out_of_sight(has_company, tape.tag_as_parameter, args[0])
            return op(*args, **kwargs)
        if types and not has_company and all(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper such as DTensor then calls the op again, on plain tensors
        if treatment is _Treatment.UNINITIALISED:
            result = op(*args, **kwargs)
            _out_of_sight(has_company, tape.tag_as_uninitialised, result)
            return result
        read = args[1:] if treatment is _Treatment.OVERWRITES_SELF else args
        inputs = _out_of_sight(has_company, self._tape.writers_of, read)
        result = op(*args, **kwargs)
        if inputs is not None:
            _out_of_sight(has_company, self._add_results, op, args, inputs, result)
        return result

    def _add_results(self, op: Any, args: Args, inputs: list[Writer], result: Any) -> None:
        tensors = [tensor for tensor in tensors_in(result) if tape.can_be_taped(tensor)]
        if tensors:
            call = self._describe(op, args, inputs)
            for tensor in tensors:
                self._tape.add_result(tensor, call)

    def _describe(self, op: Any, args: Args, inputs: list[Writer]) -> OpCall:
        was_asked_for = any(type(value) is float and not math.isfinite(value) for value in args)
        node = _running_formula()
        if node is not None:
            called_from = self._tape.origin_of(internals.autograd.sequence_number(node))
            return OpCall(op, inputs, called_from, node.name(), was_asked_for)
        called_from = origin.capture()
        self._tape.remember_origin(internals.autograd.next_sequence_number() - 1, called_from)
        return OpCall(op, inputs, called_from, None, was_asked_for)


def _is_taping() -> bool:
    active = current_policy()
    return active is not None and active.finite is FiniteLevel.OP and not device.is_capturing()


def _running_formula() -> Any:
    """The node whose backward formula made this call. None in a forward pass, also one that a checkpoint repeats."""
    if internals.autograd.is_in_backward() and (not torch.is_grad_enabled() or stack.is_called_by_the_engine()):
        return internals.autograd.running_node()
    return None


def _out_of_sight(has_company: bool, step: Any, *args: Any) -> Any:
    """The tape's own work, which no other mode may see and no fault of which may stop the program."""
    try:
        with internals.modes.no_torch_function():
            if not has_company:
                return step(*args)
            with internals.modes.no_torch_dispatch():
                return step(*args)
    except Exception as error:
        if device.is_kernel_failure(error):
            raise
        if not device.is_out_of_memory(error):
            absorb(error, "taping an op's result")
        return None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.users: set[Policy] = set()
        self.mode: _Mode | None = None


class Taping:
    """A mode belongs to one thread, and to the backward passes that it starts."""

    def __init__(self, onto: Tape) -> None:
        self._tape = onto
        self._thread = _Thread()
        self._lock = threading.Lock()
        self._users: set[Policy] = set()
        self._undo = contextlib.ExitStack()

    def start(self, settings: Policy) -> None:
        with self._lock:
            if not self._users:
                eager.run_compiled_code_eagerly(self._undo, _is_on_this_thread, _stepping_aside)
                _let_subclasses_be_made(self._undo)
            self._users.add(settings)
        thread = self._thread
        if thread.mode is None:
            thread.mode = _Mode(self._tape)
            thread.mode.__enter__()
        thread.users.add(settings)

    def stop(self, settings: Policy) -> None:
        thread = self._thread
        with self._lock:
            self._users.discard(settings)
            thread.users &= self._users
            if not self._users:
                self._undo.close()
        # Under someone else's mode it has to stay. It then passes ops through, and leaves with a later block.
        if not thread.users and thread.mode is not None and internals.modes.innermost_dispatch_mode() is thread.mode:
            thread.mode.__exit__(None, None, None)
            thread.mode = None

    def is_on(self) -> bool:
        return HAS_DISPATCHER_HOOKS and _is_on_this_thread()

    @contextlib.contextmanager
    def as_before(self, was_taped: bool) -> Iterator[None]:
        """For code that runs a second time: eagerly if it did the first time, and otherwise compiled."""
        if was_taped == self.is_on():
            yield
        elif not was_taped:
            with _stepping_aside():
                yield
        else:
            user = Policy()
            self.start(user)
            try:
                yield
            finally:
                self.stop(user)


def _let_subclasses_be_made(undo: contextlib.ExitStack) -> None:
    """On torch 2.4 `as_subclass` fails under any mode, and with it lazy modules. It is known to work from 2.14."""

    def unseen(as_subclass: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        with _stepping_aside():
            return as_subclass(*args, **kwargs)

    if BUILD.release < (2, 14):
        patches = Patches()
        patches.wrap(torch.Tensor, "as_subclass", unseen)
        undo.callback(patches.undo)


def _is_on_this_thread() -> bool:
    return any(type(mode) is _Mode for mode in internals.modes.dispatch_modes())


@contextlib.contextmanager
def _stepping_aside() -> Iterator[None]:
    mode = internals.modes.innermost_dispatch_mode()
    if type(mode) is not _Mode:
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
