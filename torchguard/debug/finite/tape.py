"""`finite="op"`: notes the extremes of every op's result on its device. Nothing reads them unless something fails."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import device, internals, origin, stack
from ...runtime.calls import current_policy
from ...runtime.origin import Origin
from ...runtime.tensors import compact, tensors_in
from ...state import policy
from ...state.faults import absorb
from ...state.log import tell_once
from . import eager

MOST_NOTES = 1 << 15  # in each of two generations; each takes 1 KiB on the device
_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64}
_PLAIN = (Tensor, torch.nn.Parameter)
_SEQUENCES = (list, tuple)
_WRITER = "_torchguard_writer"  # an attribute of a storage: the number of its latest note, or the parameter that it is
_BLANK = -1
_OP = policy.Finite.OP
_STRIDED, _new = torch.strided, tuple.__new__  # looked up once, for every op needs them


class Note(NamedTuple):
    op: Any  # None for a tensor that came from outside the tape
    extremes: tuple[Tensor, Tensor]
    inputs: list[Any]  # numbers of notes, and weak references to parameters
    rest_of_storage: Any  # likewise, where the op wrote only part of it
    origin: Origin | None  # for a backward op, that of its forward call
    node: str | None  # the backward formula that called it
    was_asked_for: bool  # an argument was itself NaN or inf, as in a mask
    identity: tuple[Any, ...]  # of an outside tensor


class _Generation:
    def __init__(self) -> None:
        self.notes: dict[int, Note] = {}
        self.origins: dict[int, Origin] = {}  # by autograd's sequence number


_generations = collections.deque([_Generation(), _Generation()], maxlen=2)  # a second optimizer needs the last step
_retired: list[Note] = []
_numbers = itertools.count()
outside: collections.deque[tuple[int, Tensor]] = collections.deque(
    maxlen=16
)  # the latest inputs, to find their samples


def next_step() -> None:
    if _generations[1].notes:
        _retired[:] = _generations[0].notes.values()
        _generations.append(_Generation())


def note_numbered(number: int) -> Note | None:
    return _generations[1].notes.get(number) or _generations[0].notes.get(number)


def writer_of(tensor: Tensor) -> Any:
    return getattr(_storage_of(tensor), _WRITER, None)


def _storage_of(value: Any) -> Any:
    """None unless it is a dense tensor that holds floating-point values. FSDP frees a tensor and keeps its shape."""
    if type(value) not in _PLAIN or value.dtype not in _DTYPES or value.layout is not _STRIDED:
        return None
    if value.is_nested or value.is_meta or not value.numel():
        return None
    storage = value.untyped_storage()
    return storage if storage.nbytes() else None


def _add(tensor: Tensor, op: Any, *fields: Any) -> int:
    """`fields` are those of a Note that follow the extremes."""
    if not tensor.is_contiguous():  # or aminmax would copy it
        tensor = compact(tensor)
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
    number, notes = next(_numbers), _generations[1].notes
    notes[number] = _new(Note, (op, torch.aminmax(tensor), *fields))
    del _retired[-1:]  # one freed for each one made, so that the garbage collector is not prompted to run
    if len(notes) >= MOST_NOTES:
        next_step()
    return number


def _sources_of(values: Any) -> list[Any]:
    sources = []
    for value in values:
        if type(value) in _PLAIN:
            if (storage := _storage_of(value)) is not None:
                sources.append(_source_of(value, storage))
        elif type(value) in _SEQUENCES and value and type(value[0]) is not int:
            sources += _sources_of(value)
    return sources


def _source_of(tensor: Tensor, storage: Any) -> Any:
    writer = getattr(storage, _WRITER, None)
    if type(writer) is weakref.ref:
        return writer
    if type(tensor) is not Tensor:  # a parameter
        setattr(storage, _WRITER, writer := weakref.ref(tensor))
        return writer
    note = None if writer is None else note_numbered(writer)
    if writer == _BLANK or (note and note.op is not None):
        return writer
    identity = tensor.data_ptr(), tensor.numel()  # a batch may be a slice of a larger tensor
    if note is None or note.identity != identity or writer not in _generations[1].notes:
        writer = _add(tensor, None, [], None, None, None, False, identity)
        outside.append((writer, tensor))
        setattr(storage, _WRITER, writer)
    return writer


class _Plan(NamedTuple):
    is_skipped: bool
    is_blank: bool  # its result is uninitialised memory
    overwrites_self: bool


@functools.lru_cache(maxsize=None)
def _plan(op: Any) -> _Plan:
    if not hasattr(op, "overloadpacket"):  # a higher-order op
        return _Plan(True, False, False)
    name = op.overloadpacket.__name__
    is_blank = "empty" in name or name.startswith("resize")
    # The optimizers' ops would cost a launch for each parameter, and a collective's result is not there yet.
    is_bulk = name.startswith(("_foreach", "_fused_adam", "_fused_sgd", "_amp_")) or "c10d" in op.namespace
    is_skipped = (
        is_bulk or (op.is_view and not is_blank) or name in ("_unsafe_view", "set_", "record_stream", "detach_")
    )
    return _Plan(is_skipped, is_blank, name in ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"))


class _Tape(internals.modes.DispatchMode):
    supports_higher_order_operators = True

    @internals.dynamo.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, plan = kwargs or {}, _plan(op)
        if types and not plan.is_skipped and not all(issubclass(kind, _PLAIN[1]) or kind is Tensor for kind in types):
            return NotImplemented  # a subclass calls the op again on plain tensors
        if plan.is_skipped or (active := current_policy()) is None or active.finite is not _OP:
            if args and type(args[0]) is _PLAIN[1] and (storage := _storage_of(args[0])) is not None:
                setattr(storage, _WRITER, weakref.ref(args[0]))  # so that its views are known
            return op(*args, **kwargs)
        inputs = None
        try:
            if not (torch.cuda.is_initialized() and internals.cuda.stream_is_capturing()):
                inputs = _sources_of(args[1:] if plan.overwrites_self else () if plan.is_blank else args)
        except Exception as error:
            _absorb(error)
        result = op(*args, **kwargs)
        try:
            if inputs is not None:
                _note_results(op, plan, args, result, inputs)
        except Exception as error:
            _absorb(error)
        return result


def _absorb(error: Exception) -> None:
    if device.is_kernel_failure(error):
        raise error
    if not device.is_out_of_memory(error):
        absorb(error, "noting an op's result")


def _note_results(op: Any, plan: _Plan, args: Any, result: Any, inputs: list[Any]) -> None:
    called_from = node_name = None
    for tensor in (result,) if type(result) is Tensor else tensors_in(result):
        if (storage := _storage_of(tensor)) is None:
            continue
        before = getattr(storage, _WRITER, None)
        if type(before) is weakref.ref:
            continue  # a parameter is read only if the trail leads to it
        if plan.is_blank:
            setattr(storage, _WRITER, _BLANK if before is None else before)
            continue
        if called_from is None:
            called_from, node_name = _whereabouts()
        was_asked_for = float in map(type, args) and not all(math.isfinite(x) for x in args if type(x) is float)
        rest = before if before is not None and tensor.nbytes < storage.nbytes() else None
        setattr(storage, _WRITER, _add(tensor, op, inputs, rest, called_from, node_name, was_asked_for, ()))


def _whereabouts() -> tuple[Origin | None, str | None]:
    node = internals.autograd.running_node() if internals.autograd.is_in_backward() else None
    if node and (not torch.is_grad_enabled() or stack.is_called_by_the_engine()):  # or else a checkpoint is recomputing
        number = internals.autograd.sequence_number(node)
        return _generations[1].origins.get(number) or _generations[0].origins.get(number), node.name()
    called_from = origin.capture()
    _generations[1].origins.setdefault(internals.autograd.next_sequence_number() - 1, called_from)
    return called_from, None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.users: set[int] = set()
        self.mode: Any = None


_thread = _Thread()
_lock = threading.Lock()
_users: set[int] = set()
_undo = contextlib.ExitStack()


def start(settings: policy.Policy) -> None:
    """A mode belongs to one thread, and to the backward passes that it starts."""
    with _lock:
        if not _users:
            _undo.enter_context(eager.compiled_code_running_eagerly(_say_that_it_runs_eagerly))
        _users.add(id(settings.reports))
    if _thread.mode is None:
        _thread.mode = _Tape()
        _thread.mode.__enter__()
    _thread.users.add(id(settings.reports))


def stop(settings: policy.Policy) -> None:
    with _lock:
        _users.discard(id(settings.reports))
        _thread.users &= _users
        if not _users:
            _undo.close()
    # Under someone else's mode it has to stay. It then passes ops through, and leaves with a later block.
    if not _thread.users and _thread.mode is not None and internals.modes.innermost_dispatch_mode() is _thread.mode:
        _thread.mode.__exit__(None, None, None)
        _thread.mode = None


def forget() -> None:
    outside.clear()
    _retired.clear()
    _generations.extend([_Generation(), _Generation()])


def _say_that_it_runs_eagerly() -> None:
    tell_once('torchguard: with finite="op", compiled code runs eagerly, so that each op can be seen.')
