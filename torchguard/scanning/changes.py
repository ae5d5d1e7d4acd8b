"""What the step changes, noted just before each change so that it can be undone. Nothing else is touched."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from ..introspect.model_tree import ModelTree
from ..runtime import internals
from ..runtime.call_sites import running_modules
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..runtime.internals.tensors import WeakView, key_of, storage_of
from ..runtime.tensors import PLAIN_TYPES, compact, holds_its_data, is_dense, tensors_in

_MADE_BY = "_torchguard_made_by"  # on a storage
_LAZY_TENSORS = getattr(torch.nn.parameter, "UninitializedTensorMixin", ())


class Changes:
    def __init__(self) -> None:
        self.refusal: RuntimeError | None = None
        self._token = object()
        self._copies: dict[Any, tuple[WeakView, Tensor]] = {}  # by storage and place, oldest first
        self._copied_bytes: collections.Counter[int] = collections.Counter()  # by storage
        self._data: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # what a tensor's `.data` was, by its id
        self._attributes: dict[tuple[int, str], Callable[[], Any]] = {}  # what puts each back, by its owner's id
        self._state: set[tuple[int, str]] = set()  # of those, the tensors and the training flags
        self._hooks: dict[int, tuple[RemovableHandle, Callable[[], Any] | None]] = {}  # None for one that it added
        self._initialized: list[Module] = []  # that have made a lazy tensor in this run
        self._new_modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def one_run(self) -> Iterator[None]:
        known = len(self._attributes)
        try:
            yield
        finally:
            self._keep_what_was_initialized(known)
            # What it wrote into a batch goes with that batch.
            self._copies = {key: copy for key, copy in self._copies.items() if copy[0].is_alive}
            self._copied_bytes = collections.Counter({key[0]: self._copied_bytes[key[0]] for key in self._copies})
            self._data = {key: data for key, data in self._data.items() if data[0]() is not None}

    def _keep_what_was_initialized(self, known: int) -> None:
        """A lazy tensor cannot be unmade, so its module keeps the sizes, flags and hooks that it set along with it."""
        if not self._initialized:
            return
        lazy, self._initialized = ModelTree(self._initialized).members, []
        for key in list(self._attributes)[known:]:
            if key[0] in lazy and key not in self._state:
                del self._attributes[key]
        tables = {id(value) for member in lazy.values() for value in vars(member.module).values()}
        self._hooks = {key: hook for key, hook in self._hooks.items() if id(hook[0].hooks_dict_ref()) not in tables}
        self._token = object()  # the tensors that it has made now belong to the model

    def undo(self) -> None:
        for view, saved in reversed(list(self._copies.values())):
            # Without a dispatch mode, it is not known which of the copies were needed.
            if (tensor := view.get()) is None or self.has_made(tensor):
                continue
            if HAS_DISPATCHER_HOOKS or not tensor.cpu().equal(saved):
                tensor.copy_(saved)
        for reference, data in self._data.values():
            if (tensor := reference()) is not None:
                tensor.data = data
        for put_back in self._attributes.values():
            put_back()
        for handle, register_again in reversed(list(self._hooks.values())):
            (register_again or handle.remove)()
        self._copies, self._copied_bytes, self._data = {}, collections.Counter(), {}
        self._attributes, self._state, self._hooks = {}, set(), {}

    def before_writing(self, tensor: Tensor) -> None:
        if not holds_its_data(tensor) or self.has_made(tensor):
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
            self._initialized += [module for module, _ in running_modules()[:1]]
        elif (known is None or known[0]() is not tensor) and not self._is_new(tensor, data):
            self._data[id(tensor)] = weakref.ref(tensor), data

    def _is_new(self, tensor: Tensor, data: Tensor) -> bool:
        """Old torch has no lasting object for a storage, so there a copied model's tensors go by their module."""
        if HAS_DISPATCHER_HOOKS:
            return self.has_made(data)
        held = (table for module in self._new_modules.values() for table in internals.modules.registries_of(module))
        return any(tensor is each for table in held for each in table.values())

    def before_setting(self, module: Module, name: str) -> None:
        if id(module) in self._new_modules or not internals.modules.is_initialized(module):
            return
        if (id(module), name) not in self._attributes:
            tables = vars(module), *internals.modules.registries_of(module)
            held = {at: table[name] for at, table in enumerate(tables) if name in table}
            self.keep(module, name, functools.partial(_put_back, module, name, held))
            if name == "training" or any(type(value) in PLAIN_TYPES for value in held.values()):
                self._state.add((id(module), name))

    def note_a_new_hook(self, handle: RemovableHandle) -> None:
        self._hooks[id(handle)] = handle, None

    def before_removing(self, handle: RemovableHandle) -> None:
        if self._initialized:  # the hook has done its work, so what is written from here on is the step's
            self._token = object()
        if id(handle) not in self._hooks:
            tables = [(table, dict(table)) for table in _tables_of(handle)]
            self._hooks[id(handle)] = handle, functools.partial(_register_again, handle.id, tables)
        elif self._hooks[id(handle)][1] is None:
            del self._hooks[id(handle)]

    def keep(self, owner: Any, name: str, put_back: Callable[[], Any]) -> None:
        """`put_back` holds the owner."""
        self._attributes.setdefault((id(owner), name), put_back)

    def note_a_new_module(self, module: Module) -> None:
        self._new_modules[id(module)] = module

    def note_results(self, results: Any, arguments: Any) -> None:
        """What the step has made for itself stays as the step leaves it."""
        given = {key_of(storage_of(tensor)) for tensor in tensors_in(arguments) if is_dense(tensor)}
        for tensor in tensors_in([results]):
            if is_dense(tensor) and key_of(storage := storage_of(tensor)) not in given:
                setattr(storage, _MADE_BY, self._token)

    def has_made(self, tensor: Tensor) -> bool:
        is_readable = not isinstance(tensor, _LAZY_TENSORS) and is_dense(tensor)
        return is_readable and getattr(storage_of(tensor), _MADE_BY, None) is self._token


def _put_back(module: Module, name: str, held: dict[int, Any]) -> None:
    """`held` is what each of its tables had under that name."""
    for at, table in enumerate((vars(module), *internals.modules.registries_of(module))):
        if at in held:
            table[name] = held[at]
        elif name in table:
            del table[name]


def _tables_of(handle: RemovableHandle) -> list[Any]:
    """Those that hold the hook, and its options. Releases have none, one or several of the second kind."""
    extra = getattr(handle, "extra_dict_ref", None) or ()
    references = handle.hooks_dict_ref, *(extra if isinstance(extra, tuple) else [extra])
    return [table for table in (reference() for reference in references) if table and handle.id in table]


def _register_again(key: int, tables: list[tuple[Any, dict[int, Any]]]) -> None:
    """At its place among the others, which is the order in which they run."""
    for table, before in tables:
        table[key] = before[key]
        for later in list(before)[list(before).index(key) + 1 :]:
            if later in table:
                table[later] = table.pop(later)
