"""torch 1.5 to 2.3: wrappers on the functions through which Python reaches each guarded op.

Signatures only. Each puts the arguments in aten's order and hands them to the rules that the dispatcher hooks use.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
from typing import Any, Callable, Dict, Optional, Sequence, Tuple

import torch
import wrapt

from .. import internals, policy, rules
from ..calls import Call, holds_tensors, make_call, tensors_in
from ..rules import distance, embeddings, layers, linalg, losses
from ..rules.rule import Rule

Arguments = Optional[Tuple[Tuple[Any, ...], Dict[str, Any]]]  # None: this call is not one for the rules
Signature = Callable[..., Arguments]


def _positional(*args: Any) -> Arguments:
    """For inner functions, which only torch calls."""
    return args, {}


def _matrix(input: Any = None, /, *rest: Any, **options: Any) -> Arguments:
    input = next((options.pop(name) for name in ("input", "A") if name in options), input)
    rest += tuple(options.pop(name) for name in ("UPLO",) if name in options)
    return (input, *rest), options


def _system(*operands: Any, **options: Any) -> Arguments:
    names = ("input", "A", "other", "B", "LU_data", "LU_pivots")
    return (*operands, *(options.pop(name) for name in names if name in options)), options


def _pdist(input: Any, p: float = 2) -> Arguments:
    return (input, p), {}


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Arguments:
    return ((input, pad, mode, value), {}) if mode == "reflect" and len(pad) == 2 else None


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Arguments:
    return (query, key, value, attn_mask, dropout_p, is_causal), options


_LOSSES = (losses.large_cross_entropy, losses.cross_entropy)
PATCHES: Sequence[tuple[str, Signature, Sequence[Rule]]] = (
    ("_nn.nll_loss _nn.nll_loss2d _nn.nll_loss_nd _nn.cross_entropy_loss", _positional, _LOSSES),
    ("embedding", _positional, [embeddings.embedding]),
    ("embedding_renorm_", _positional, [embeddings.embedding_renorm]),
    ("_VF.cdist", _positional, [distance.cdist]),
    ("pdist nn.functional.pdist", _pdist, [distance.pdist]),
    ("inverse Tensor.inverse linalg.inv linalg.inv_ex", _matrix, [linalg.inverse]),
    ("cholesky Tensor.cholesky linalg.cholesky linalg.cholesky_ex", _matrix, [linalg.cholesky]),
    ("linalg.eigh linalg.eigvalsh", _matrix, [linalg.eigh]),
    ("linalg.solve linalg.solve_ex", _system, [linalg.solve]),
    ("solve Tensor.solve lu_solve Tensor.lu_solve", _system, [linalg.legacy_solve]),
    ("linalg.solve_triangular", _system, [linalg.solve_triangular]),
    ("nn.functional.scaled_dot_product_attention", _attention, [layers.attention]),
    ("_nn.reflection_pad1d", _positional, [layers.reflection_pad]),
    ("_nn.pad nn.functional.pad", _pad, [layers.reflection_pad]),
    ("_nn.fractional_max_pool2d _nn.fractional_max_pool3d", _positional, [layers.fractional_max_pool]),
    ("grid_sampler", _positional, [layers.grid_sample]),
)


class _Guarded(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """Passes for the function that it wraps: same name, documentation, hash and equality."""

    def __init__(self, source: str, original: Any, signature: Signature, chain: Sequence[Rule]) -> None:
        super().__init__(original)
        self._self_source, self._self_signature, self._self_chain = source, signature, chain

    @internals.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        active = policy.current()
        try:
            arguments = active and self._self_signature(*args, **kwargs)
        except TypeError:  # torch words this better
            arguments = None
        kind = arguments and _plain_device_type(*arguments)
        if not (active and arguments and kind):
            return self.__wrapped__(*args, **kwargs)
        writes = self._self_source.endswith("_") or holds_tensors(kwargs.get("out"))
        as_call = functools.partial(make_call, source=self._self_source, on_cpu=kind == "cpu")
        call: Call = as_call(self.__wrapped__, writes=writes)
        for rule in reversed(self._self_chain):
            if rule.checks_values or kind == "cuda":
                call = as_call(rule.run, call, active, writes=writes)
        return call(*arguments[0], **{name: value for name, value in arguments[1].items() if value is not None})

    def __copy__(self) -> _Guarded:
        return self

    def __deepcopy__(self, memo: Any) -> _Guarded:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as the original does, so that loading needs no torchguard."""
        by_name = self.__wrapped__.__reduce_ex__(protocol)
        if isinstance(by_name, str) and getattr(sys.modules[self.__module__], by_name, None) is not self:
            return operator.getitem, ((self.__wrapped__,), 0)
        return by_name


class _GuardedMethod(_Guarded):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def _plain_device_type(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """ "cpu" or "cuda" if the call is on ordinary dense tensors of one device and nothing is recording it."""
    tensors = list(tensors_in([*args, *kwargs.values()]))
    if not (args and isinstance(args[0], torch.Tensor)) or internals.is_traced_or_transformed():
        return None
    for value in args:
        if hasattr(type(value), "__torch_function__") and type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None  # it calls this function again with plain tensors, or means something else by it
    if any(tensor.layout != torch.strided or getattr(tensor, "is_nested", False) for tensor in tensors):
        return None
    devices = {tensor.device for tensor in tensors}
    return args[0].device.type if len(devices) == 1 and args[0].device.type in ("cpu", "cuda") else None


_undo: list[Callable[[], None]] = []
_wrappers: list[_Guarded] = []  # never freed: TorchScript knows them by id


def _present() -> list[tuple[str, Any, Signature, list[Rule]]]:
    found = []
    for names, signature, chain in PATCHES:
        needed = [rule for rule in chain if rules.is_needed(rule)]
        for source in map(internals.full_name, names.split()):
            original = internals.lookup(source)
            # A Python function of that name calls one of the others, or only says that it was removed.
            if needed and original is not None and not isinstance(original, types.FunctionType):
                found.append((source, original, signature, needed))
    return found


def active_rules() -> list[Rule]:
    return [rule for *_, chain in _present() for rule in chain]


def install() -> None:
    for source, original, signature, chain in _present():
        path, _, name = source.rpartition(".")
        owner = internals.lookup(path)
        wrapper = (_GuardedMethod if owner is torch.Tensor else _Guarded)(source, original, signature, chain)
        _wrappers.append(wrapper)
        internals.copy_script_binding(original, wrapper)
        inherited = name not in vars(owner)
        _undo.append(
            functools.partial(delattr, owner, name) if inherited else functools.partial(setattr, owner, name, original)
        )
        setattr(owner, name, wrapper)
        if owner is torch and original.__module__ is None:  # torch.fx would search torch for the original, in vain
            original.__module__ = "torch"
            _undo.append(functools.partial(setattr, original, "__module__", None))


def remove() -> None:
    while _undo:
        _undo.pop()()
