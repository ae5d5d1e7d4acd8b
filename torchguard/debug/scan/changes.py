"""What the step changes, noted just before each change so that it can be undone. Nothing else is touched."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import weakref
from contextvars import ContextVar
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from ...explain.model_tree import buffers_of, parameters_of
from ...runtime import dispatch_modes, internals, job
from ...runtime.installed import HAS_DISPATCHER_HOOKS
from ...runtime.internals.storages import WeakView, key_of, storage_of
from ...runtime.objects import MISSING
from ...runtime.patching import Patches
from ...runtime.tensors import PLAIN_TYPES, compact, holds_its_data, is_dense, tensors_in

_MADE_BY = "_torchguard_made_by"  # on a storage
_SETTERS = ("__setattr__", "__delattr__", "register_buffer", "register_parameter", "add_module")
_MAKES_A_COLLECTIVE = (
    "scan cannot run this step, because it makes a collective ({}). The ranks run the step different numbers of "
    "times, so that would hang the job. Give the step a model that is not sharded, and reduce nothing across ranks."
)

_recording: ContextVar[Changes | None] = ContextVar("torchguard.scan.recording", default=None)


class Changes(contextlib.ExitStack):
    """It undoes them as it closes."""

    def __init__(self) -> None:
        super().__init__()
        self.refusal: RuntimeError | None = None
        self._token = object()
        self._copies: dict[Any, tuple[WeakView, Tensor]] = {}  # by storage and place, oldest first
        self._copied_bytes: collections.Counter[int] = collections.Counter()  # by storage
        self._data: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # what a tensor's `.data` was, by its id
        self._attributes: dict[tuple[int, str], tuple[Any, Any]] = {}  # a module's table, and what it held
        self._new_modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()

    def __enter__(self) -> Changes:
        patches = Patches()
        self.callback(patches.undo)
        self.callback(self.undo)
        _watch_modules(patches)
        if HAS_DISPATCHER_HOOKS:
            dispatch_modes.let_subclasses_be_made(patches, _Writes)
        if HAS_DISPATCHER_HOOKS and internals.dynamo.EVAL_FRAME in sys.modules:
            dispatch_modes.run_compiled_code_eagerly(patches, _Writes)  # each size of batch would be compiled
            if not dispatch_modes.CAN_CHOOSE_FOR_EACH_CALL:
                patches.wrap(*internals.dynamo.switch_of_old_releases(), _stay_off)
        return self

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with _recorded_by(self), _Writes(self) if HAS_DISPATCHER_HOOKS else contextlib.nullcontext():
                yield
        finally:  # what it wrote into a batch goes with that batch
            self._copies = {key: copy for key, copy in self._copies.items() if copy[0].is_alive}
            self._copied_bytes = collections.Counter({key[0]: self._copied_bytes[key[0]] for key in self._copies})
            self._data = {key: data for key, data in self._data.items() if data[0]() is not None}

    def undo(self) -> None:
        for view, saved in reversed(list(self._copies.values())):
            # Without a dispatch mode, it is not known which of the copies were needed.
            if (tensor := view.get()) is not None and (HAS_DISPATCHER_HOOKS or not tensor.cpu().equal(saved)):
                tensor.copy_(saved)
        for reference, data in self._data.values():
            if (tensor := reference()) is not None:
                tensor.data = data
        for (_, name), (table, value) in self._attributes.items():
            table.pop(name, None) if value is MISSING else table.update({name: value})
        self._copies, self._copied_bytes, self._data, self._attributes = {}, collections.Counter(), {}, {}

    def before_writing(self, tensor: Tensor) -> None:
        if not holds_its_data(tensor) or self._has_made(tensor):
            return
        storage = storage_of(tensor)
        key = key_of(storage)
        if (key,) in self._copies:
            return
        if HAS_DISPATCHER_HOOKS and self._copied_bytes[key] > storage.nbytes():  # as a queue is, a slice at a time
            place: tuple[Any, ...] = (key,)
            tensor = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        else:
            tensor = compact(tensor)
            place = key, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if place not in self._copies:
            self._copies[place] = WeakView(tensor), tensor.detach().to("cpu", copy=True)
            self._copied_bytes[key] += tensor.numel() * tensor.element_size()

    def before_replacing_data(self, tensor: Tensor, data: Tensor) -> None:
        known = self._data.get(id(tensor))
        if (known is None or known[0]() is not tensor) and not self._has_made(data):
            self._data[id(tensor)] = weakref.ref(tensor), data

    def before_setting(self, module: Module, name: str) -> None:
        if id(module) not in self._new_modules and internals.modules.is_initialized(module):
            for table in (vars(module), *internals.modules.registries_of(module)):
                if isinstance(table, dict):
                    self._attributes.setdefault((id(table), name), (table, table.get(name, MISSING)))

    def note_a_new_module(self, module: Module) -> None:
        self._new_modules[id(module)] = module

    def note_results(self, results: Any, arguments: Any) -> None:
        given = {key_of(storage_of(tensor)) for tensor in tensors_in(arguments) if is_dense(tensor)}
        for tensor in tensors_in(results):
            if is_dense(tensor) and key_of(storage := storage_of(tensor)) not in given:
                setattr(storage, _MADE_BY, self._token)

    def _has_made(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and getattr(storage_of(tensor), _MADE_BY, None) is self._token


@contextlib.contextmanager
def _recorded_by(changes: Changes | None) -> Iterator[None]:
    token = _recording.set(changes)
    try:
        yield
    finally:
        _recording.reset(token)


class _Writes(internals.modes.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, changes: Changes) -> None:
        super().__init__()
        self._changes = changes

    @internals.dynamo.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        changes, kwargs = self._changes, kwargs or {}
        if _recording.get() is not changes or not internals.dispatch.is_overload(op) or internals.modes.is_tracing():
            return op(*args, **kwargs)
        if types and all(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper such as DTensor then calls the op again, on plain tensors
        if "c10d" in op.namespace and job.has_other_ranks():
            changes.refusal = RuntimeError(_MAKES_A_COLLECTIVE.format(op.overloadpacket.__name__.strip("_")))
            raise changes.refusal
        with internals.modes.unobserved():
            written = [(tensor, tensor.detach()) for tensor in _written_by(op, args, kwargs)]
            for tensor, _ in () if torch.Tag.inplace_view in op.tags else written:
                changes.before_writing(tensor)
        result = internals.dispatch.without_a_frame(op)(*args, **kwargs)
        with internals.modes.unobserved():
            for tensor, before in written:
                if not tensor.is_set_to(before):  # an observer resizes its buffers at its first call
                    changes.before_replacing_data(tensor, before)
            if not (written or op.is_view):
                changes.note_results(result, [*args, *kwargs.values()])
        return result


def _written_by(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    places, switch = _places_written_by(op)
    if not places or (switch is not None and switch < len(args) and not args[switch]):
        return []
    given = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
    return [tensor for tensor in tensors_in(given) if is_dense(tensor)]


@functools.lru_cache(maxsize=None)
def _places_written_by(op: Any) -> tuple[tuple[tuple[int, str], ...], int | None]:
    """And the position of a flag that has to be set for that. Most schemas of norms do not mark their statistics."""
    names = internals.dispatch.argument_names(op)
    if "running_mean" not in names or "no_training" in op.name() or "backward" in op.name():
        return internals.dispatch.written_arguments(op), None
    statistics = tuple((at, name) for at, name in enumerate(names) if name.startswith("running_"))
    return statistics, next((at for at, name in enumerate(names) if name in ("training", "use_input_stats")), None)


def _stay_off(switch: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    return switch(None) if _recording.get() and dispatch_modes.is_on(_Writes) else switch(*args, **kwargs)


def _watch_modules(patches: Patches) -> None:
    """No op runs when an attribute or a tensor's `.data` is bound anew."""

    def before(note: Callable[..., None]) -> Callable[..., Any]:
        def wrapper(method: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
            if (changes := _recording.get()) is not None:
                note(changes, module, args, kwargs)
            return method(*args, **kwargs)

        return internals.dynamo.never_compiled(wrapper)

    for setter in _SETTERS:
        patches.wrap(Module, setter, before(_note_an_attribute))
    patches.wrap(Module, "__init__", before(lambda changes, module, *_: changes.note_a_new_module(module)))
    patches.wrap(Module, internals.modules.CONVERT, before(_note_every_tensor))
    patches.wrap(Module, "__call__", before(_prepare_for_a_call))
    data: Any = Tensor.data

    def set_data(tensor: Tensor, value: Tensor) -> None:
        if (changes := _recording.get()) is not None:
            changes.before_replacing_data(tensor, tensor.data)
        data.__set__(tensor, value)

    patches.replace(Tensor, "data", property(data.__get__, set_data), data)


def _note_an_attribute(changes: Changes, module: Module, args: Any, kwargs: Any) -> None:
    changes.before_setting(module, args[0] if args else kwargs.get("name"))


def _note_every_tensor(changes: Changes, module: Module, args: Any, kwargs: Any) -> None:
    for name in (*internals.modules.parameters_of(module), *internals.modules.buffers_of(module)):
        changes.before_setting(module, name)


def _prepare_for_a_call(changes: Changes, module: Module, args: Any, kwargs: Any) -> None:
    if internals.modules.is_lazy(module):
        with _recorded_by(None):  # this cannot be undone, but what follows it can
            internals.modules.initialize(module, args, kwargs)
    if isinstance(module, DistributedDataParallel):
        module.require_forward_param_sync = False  # without gradients, its only collective is to send its buffers
    elif isinstance(module, DataParallel):
        module.device_ids = module.device_ids[:1]  # its threads would be neither guarded nor watched
    if not HAS_DISPATCHER_HOOKS:  # there is no dispatch mode to show which of these it writes to
        for tensor in (*parameters_of(module), *buffers_of(module), *tensors_in(list(vars(module).values()))):
            if type(tensor) in PLAIN_TYPES:
                changes.before_replacing_data(tensor, tensor.data)
                changes.before_writing(tensor)
