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

from ..introspect.model_tree import ModelTree
from ..runtime import internals
from ..runtime.call_sites import running_modules
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..runtime.internals.tensors import WeakView, key_of, storage_of
from ..runtime.tensors import compact, holds_its_data, is_dense, tensors_in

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
        self._builders: list[Module] = []  # that have gained a member in this run, or have made a lazy one
        self._new_modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def one_run(self) -> Iterator[None]:
        known = len(self._attributes)
        try:
            yield
        finally:
            self._accept_what_was_built(known)
            # What it wrote into a batch goes with that batch.
            self._copies = {key: copy for key, copy in self._copies.items() if copy[0].is_alive}
            self._copied_bytes = collections.Counter({key[0]: self._copied_bytes[key[0]] for key in self._copies})
            self._data = {key: data for key, data in self._data.items() if data[0]() is not None}

    def _accept_what_was_built(self, known: int) -> None:
        """A module that builds itself keeps all that this run has set in it, since half of that would break it."""
        if self._builders:
            built, self._builders = ModelTree(self._builders).members, []
            for owner, name in list(self._attributes)[known:]:
                if owner in built and name != "training":
                    del self._attributes[owner, name]
            self._token = object()  # the tensors that it has made now belong to the model

    def _note_building(self, *modules: Module) -> None:
        self._builders += [*modules, *(module for module, _ in running_modules()[:1])]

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

    def before_writing(self, tensor: Tensor, even_if_new: bool = False) -> None:
        if not holds_its_data(tensor) or (self._has_made(tensor) and not even_if_new):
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
            self._note_building()
        elif (known is None or known[0]() is not tensor) and not self._has_made(data):
            self._data[id(tensor)] = weakref.ref(tensor), data

    def before_setting(self, module: Module, name: str, is_a_member: bool = False) -> None:
        if id(module) in self._new_modules or not internals.modules.is_initialized(module):
            return
        registries = internals.modules.registries_of(module)
        if is_a_member and not any(name in registry for registry in registries):
            self._note_building(module)
        if (id(module), name) not in self._attributes:
            tables = vars(module), *registries
            held = {at: table[name] for at, table in enumerate(tables) if name in table}
            self.keep(module, name, functools.partial(_put_back, module, name, held))

    def keep(self, owner: Any, name: str, put_back: Callable[[], Any]) -> None:
        """`put_back` holds the owner."""
        self._attributes.setdefault((id(owner), name), put_back)

    def note_a_new_module(self, module: Module) -> None:
        self._new_modules[id(module)] = module

    def note_results(self, results: Any, arguments: Any) -> None:
        given = {key_of(storage_of(tensor)) for tensor in tensors_in(arguments) if is_dense(tensor)}
        for tensor in tensors_in(results):
            if is_dense(tensor) and key_of(storage := storage_of(tensor)) not in given:
                setattr(storage, _MADE_BY, self._token)

    def _has_made(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and getattr(storage_of(tensor), _MADE_BY, None) is self._token


def _put_back(module: Module, name: str, held: dict[int, Any]) -> None:
    """`held` is what each of its tables had under that name."""
    for at, table in enumerate((vars(module), *internals.modules.registries_of(module))):
        if at in held:
            table[name] = held[at]
        elif name in table:
            del table[name]
