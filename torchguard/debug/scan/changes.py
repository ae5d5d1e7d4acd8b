"""What the step changes, noted just before each change so that it can be undone. Nothing else is touched."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import sys
import weakref
from contextvars import ContextVar
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.nn import DataParallel, Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from ...explain.model_tree import buffers_of, parameters_of
from ...runtime import dispatch_modes, graphs, internals, job
from ...runtime.installed import HAS_DISPATCHER_HOOKS
from ...runtime.internals.storages import WeakView, key_of, storage_of
from ...runtime.patching import Patches
from ...runtime.tensors import PLAIN_TYPES, compact, holds_its_data, is_dense, tensors_in

_MADE_BY = "_torchguard_made_by"  # on a storage
_LAZY_TENSORS = getattr(torch.nn.parameter, "UninitializedTensorMixin", ())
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
        self._attributes: dict[tuple[int, str], Callable[[], Any]] = {}  # what puts each back, by its owner's id
        self._is_building = False  # the innermost call has given a module a new member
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
            with _recorded_by(self), _Writes(self) if HAS_DISPATCHER_HOOKS else contextlib.nullcontext(), self.a_call():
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
        for put_back in self._attributes.values():
            put_back()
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
        if isinstance(tensor, _LAZY_TENSORS):
            self._is_building = True
        elif (known is None or known[0]() is not tensor) and not self._has_made(data):
            self._data[id(tensor)] = weakref.ref(tensor), data

    def before_setting(self, module: Module, name: str, value: Any = None) -> None:
        if id(module) in self._new_modules or not internals.modules.is_initialized(module):
            return
        registries = internals.modules.registries_of(module)
        self._is_building |= value is not None and not any(name in registry for registry in registries)
        for table in (vars(module), *registries):
            if name in table:
                self.keep(table, name, functools.partial(table.__setitem__, name, table[name]))
            elif isinstance(table, dict):
                self.keep(table, name, functools.partial(table.pop, name, None))

    def keep(self, owner: Any, name: str, put_back: Callable[[], Any]) -> None:
        self._attributes.setdefault((id(owner), name), put_back)

    @contextlib.contextmanager
    def a_call(self) -> Iterator[None]:
        """A module that builds itself stays built, with all that this call has set: half of that would break it."""
        outer, self._is_building, known = self._is_building, False, len(self._attributes)
        try:
            yield
        finally:
            if self._is_building:
                self._attributes = dict(itertools.islice(self._attributes.items(), known))
                self._token = object()  # what it has made now belongs to the model
            self._is_building = outer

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
        is_recorded = _recording.get() is changes or internals.autograd.is_in_backward()
        if not is_recorded or not internals.dispatch.is_overload(op) or internals.modes.is_tracing():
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

    def call(method: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        if (changes := _recording.get()) is None:
            return method(*args, **kwargs)
        _prepare_for_a_call(changes, module, args, kwargs)
        with changes.a_call():
            return method(*args, **kwargs)

    for setter in _SETTERS:
        patches.wrap(Module, setter, before(functools.partial(_note_an_attribute, setter)))
    patches.wrap(Module, "__init__", before(lambda changes, module, *_: changes.note_a_new_module(module)))
    patches.wrap(Module, "train", before(_note_the_mode))
    patches.wrap(Module, internals.modules.CONVERT, before(_note_every_tensor))
    patches.wrap(Module, "__call__", internals.dynamo.never_compiled(call))
    patches.wrap(torch.autograd, internals.autograd.BACKWARD, before(_note_the_gradients))
    data: Any = Tensor.data

    def set_data(tensor: Tensor, value: Tensor) -> None:
        if (changes := _recording.get()) is not None:
            changes.before_replacing_data(tensor, tensor.data)
        data.__set__(tensor, value)

    patches.replace(Tensor, "data", property(data.__get__, set_data), data)


def _note_an_attribute(setter: str, changes: Changes, module: Module, args: Any, kwargs: Any) -> None:
    name, value = (*args, *kwargs.values(), None)[:2]
    is_a_member = setter != "__setattr__" or isinstance(value, (Module, Parameter))
    changes.before_setting(module, kwargs.get("name", name), value if is_a_member else None)


def _note_the_mode(changes: Changes, module: Module, args: Any, kwargs: Any) -> None:
    if isinstance(module, torch.jit.ScriptModule):  # it keeps its attributes in C++
        changes.keep(module, "training", functools.partial(setattr, module, "training", module.training))


def _note_the_gradients(changes: Changes, _: Any, args: Any, kwargs: Any) -> None:
    """An op adds to one that is there already."""
    roots, _, accumulates = internals.autograd.arguments_of_backward(args, kwargs)
    for leaf in graphs.leaves_from((root.grad_fn for root in tensors_in(roots) if accumulates), math.inf):
        if isinstance(leaf, Parameter) and leaf.grad is None:
            changes.keep(leaf, "grad", functools.partial(setattr, leaf, "grad", None))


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
    for part in module.modules() if isinstance(module, torch.jit.ScriptModule) else ():
        for name, _ in internals.modules.buffers_of(part).items():
            changes.before_setting(part, name)
    if not HAS_DISPATCHER_HOOKS:  # there is no dispatch mode to show which of these it writes to
        for tensor in (*parameters_of(module), *buffers_of(module), *tensors_in(list(vars(module).values()))):
            if type(tensor) in PLAIN_TYPES:
                changes.before_replacing_data(tensor, tensor.data)
                changes.before_writing(tensor)
