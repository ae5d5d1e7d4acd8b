"""Seeing each change that the step is about to make, on its own thread: by a dispatch mode, and by wrappers."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from contextvars import ContextVar
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.nn import DataParallel, Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ..introspect import graphs
from ..introspect.model_tree import buffers_of, parameters_of
from ..runtime import backward, dispatch_modes, internals, job, stack
from ..runtime.backward import BackwardPass
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..runtime.patching import Patches, SharedPatches
from ..runtime.tensors import PLAIN_TYPES, is_dense, tensors_in
from .changes import Changes

_SETTERS = ("__setattr__", "__delattr__", "register_buffer", "register_parameter", "add_module")
_MAKES_A_COLLECTIVE = (
    "scan cannot run this step, because it makes a collective ({}). The ranks run the step different numbers of "
    "times, so that would hang the job. Give the step a model that is not sharded, and reduce nothing across ranks."
)

_recording: ContextVar[Changes | None] = ContextVar("torchguard.scan.recording", default=None)


@contextlib.contextmanager
def undone_afterwards() -> Iterator[Changes]:
    changes = Changes()
    _wrappers.add_user(changes)
    try:
        yield changes
    finally:
        _wrappers.remove_user(changes)
        changes.undo()


@contextlib.contextmanager
def recording(changes: Changes) -> Iterator[None]:
    """One run of the step."""
    token = _recording.set(changes)
    try:
        with changes.one_run(), _Writes(changes) if HAS_DISPATCHER_HOOKS else contextlib.nullcontext():
            yield
    finally:
        _recording.reset(token)


class _Writes(internals.modes.DispatchMode):
    supports_higher_order_operators = needs_no_policy = True

    def __init__(self, changes: Changes) -> None:
        super().__init__()
        self._changes = changes

    @internals.dynamo.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        changes, kwargs = self._changes, kwargs or {}
        if not internals.dispatch.is_overload(op) or internals.modes.is_tracing():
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
            elif op is torch.ops.aten.lift_fresh.default:  # as `torch.tensor` ends
                changes.note_results(result, ())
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


def _make_way_for_the_mode(patches: Patches) -> None:
    def stay_off(switch: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        return switch(None) if dispatch_modes.is_on(_Writes) else switch(*args, **kwargs)

    dispatch_modes.let_subclasses_be_made(patches, _Writes)
    if internals.dynamo.EVAL_FRAME in sys.modules:
        dispatch_modes.run_compiled_code_eagerly(patches, _Writes)  # or each size of batch would be compiled
        if not dispatch_modes.CAN_CHOOSE_FOR_EACH_CALL:
            patches.wrap(*internals.dynamo.switch_of_old_releases(), stay_off)


def _current() -> Changes | None:
    """Another thread's compiler may be tracing a wrapper, and cannot follow a context variable."""
    return None if HAS_DISPATCHER_HOOKS and torch.compiler.is_dynamo_compiling() else _recording.get()


def _call_first(patches: Patches, note: Callable[..., None], owner: type, *names: str) -> None:
    """`note` gets the changes and the method's arguments. These are plain functions, which Dynamo can trace."""

    def around(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (changes := _current()) is not None:
                note(changes, self, args, kwargs)
            return method(self, *args, **kwargs)

        own: Any = wrapper  # Dynamo tells methods apart by their code
        own.__code__ = own.__code__.replace(co_name=method.__name__)
        return wrapper

    for name in names:
        patches.replace(owner, name, around(getattr(owner, name)), getattr(owner, name))


def _wrap(patches: Patches) -> None:
    _watch_modules(patches)
    _watch_tensors(patches)
    if HAS_DISPATCHER_HOOKS:
        _make_way_for_the_mode(patches)
    else:
        _call_first(patches, _copy_every_tensor, Module, "__call__")


_wrappers = SharedPatches(_wrap)  # scans on several threads may overlap


def _watch_modules(patches: Patches) -> None:
    """No op runs when an attribute is bound anew. An ordinary call is not wrapped: another thread may compile it."""
    _call_first(patches, _note_an_attribute, Module, *_SETTERS)
    _call_first(
        patches, lambda changes, module, *_: changes.note_a_new_module(module), Module, "__init__", "__setstate__"
    )
    _call_first(patches, _note_every_tensor, Module, internals.modules.CONVERT)
    _call_first(patches, lambda changes, handle, *_: changes.note_a_new_hook(handle), RemovableHandle, "__init__")
    _call_first(patches, lambda changes, handle, *_: changes.before_removing(handle), RemovableHandle, "remove")
    _call_first(patches, _note_a_scripted_module, torch.jit.ScriptModule, "__call__", "train")
    _call_first(patches, _send_no_buffers, DistributedDataParallel, "forward")
    _call_first(patches, _use_one_device, DataParallel, "forward")


def _watch_tensors(patches: Patches) -> None:
    data: Any = Tensor.data

    def set_data(tensor: Tensor, value: Tensor) -> None:
        if (changes := _current()) is not None:
            changes.before_replacing_data(tensor, tensor.data)
        data.__set__(tensor, value)

    patches.replace(Tensor, "data", property(data.__get__, set_data), data)
    backward.watch(patches, _note_the_gradients)
    _call_first(patches, _note_whether_it_is_frozen, Parameter, "__setattr__", "requires_grad_")
    patches.wrap(Tensor, "__deepcopy__", _note_the_result)
    patches.wrap(torch, internals.tensors.REBUILD, _note_what_is_loaded)


def _note_whether_it_is_frozen(changes: Changes, weight: Tensor, args: Any, kwargs: Any) -> None:
    is_about_it = not args or not isinstance(args[0], str) or args[0] == "requires_grad"
    if is_about_it and not changes.has_made(weight):
        changes.keep(weight, "requires_grad", functools.partial(weight.requires_grad_, weight.requires_grad))


def _note_the_result(make: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    """No op makes the memory of a copy, or of a tensor from a file."""
    result = make(*args, **kwargs)
    if (changes := _current()) is not None:
        changes.note_results(result, ())
    return result


def _note_what_is_loaded(make: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    is_loading = _current() is not None and any(map(internals.frames.is_loading_a_file, stack.frames()))
    return _note_the_result(make, instance, args, kwargs) if is_loading else make(*args, **kwargs)


def _note_an_attribute(changes: Changes, module: Module, args: Any, kwargs: Any) -> None:
    changes.before_setting(module, args[0] if args else kwargs["name"])


def _note_every_tensor(changes: Changes, module: Module, *_: Any) -> None:
    for name, _tensor in (
        *internals.modules.parameters_of(module).items(),
        *internals.modules.buffers_of(module).items(),
    ):
        changes.before_setting(module, name)


def _note_a_scripted_module(changes: Changes, module: Module, *_: Any) -> None:
    """It keeps its attributes in C++, and binds them there."""
    for part in module.modules():
        changes.keep(part, "training", functools.partial(setattr, part, "training", part.training))
        for name, _buffer in internals.modules.buffers_of(part).items():
            changes.before_setting(part, name)


def _note_the_gradients(run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
    """Those that are about to be made. To one that is there already, an op adds."""
    if (changes := _recording.get()) is not None and backward_pass.accumulates:
        for leaf in graphs.leaves_from((root.grad_fn for root in tensors_in(backward_pass.roots)), math.inf):
            if isinstance(leaf, Parameter) and leaf.grad is None:
                changes.keep(leaf, "grad", functools.partial(setattr, leaf, "grad", None))
    return run()


def _send_no_buffers(changes: Changes, wrapper: Any, *_: Any) -> None:
    """Without gradients, that is DDP's only collective."""
    wrapper.require_forward_param_sync = False


def _use_one_device(changes: Changes, wrapper: Any, *_: Any) -> None:
    """DataParallel's threads would be neither guarded nor watched."""
    wrapper.device_ids = wrapper.device_ids[:1]


def _copy_every_tensor(changes: Changes, module: Module, *_: Any) -> None:
    """Where there is no dispatch mode to show which of them it writes to."""
    for tensor in (*parameters_of(module), *buffers_of(module), *tensors_in(list(vars(module).values()))):
        if type(tensor) in PLAIN_TYPES:
            changes.before_replacing_data(tensor, tensor.data)
            changes.before_writing(tensor)
