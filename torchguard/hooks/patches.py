"""torch 1.5 to 2.3: wrappers on the functions through which Python reaches each guarded op.

Signatures only. Each puts the arguments in aten's order and hands them to the rules that the dispatcher hooks use.
"""

from __future__ import annotations

import functools
import types
from typing import Any, Callable, Dict, Optional, Sequence, Tuple

from ..rules import attention, distance, embeddings, handler_for, linalg, losses, pooling, resampling, rows
from ..runtime import internals
from ..runtime.calls import Args, Options, Rule, make_call
from ..runtime.tensors import holds_tensors
from ..state.internal_errors import unless_it_fails
from . import proxies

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


def _triangular(input: Any, A: Any, *rest: Any, **options: Any) -> Arguments:
    return (input, A, *rest), options


def _avg_pool(
    input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *rest: Any, **options: Any
) -> Arguments:
    return (input, kernel_size, stride or (), [padding] * 2 if isinstance(padding, int) else padding, *rest), options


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
PATCHES: Sequence[tuple[str, Signature, Sequence[Any]]] = (  # mypy does not see that a decorated class is a Rule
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
    ("triangular_solve Tensor.triangular_solve", _triangular, [linalg.triangular_solve]),
    ("nn.functional.scaled_dot_product_attention", _attention, [attention.attention]),
    ("_nn.reflection_pad1d", _positional, [resampling.reflection_pad1d]),
    ("_nn.pad nn.functional.pad", _pad, [resampling.reflection_pad1d]),
    ("nn.functional.avg_pool2d", _avg_pool, [pooling.avg_pool2d]),
    ("_nn.fractional_max_pool2d _nn.fractional_max_pool3d", _positional, [pooling.fractional_max_pool]),
    ("grid_sampler", _positional, [resampling.grid_sample]),
    ("layer_norm", _positional, [rows.layer_norm]),
)


def _serve(
    op_path: str, signature: Signature, chain: Sequence[Rule], original: Callable[..., Any], args: Args, kwargs: Options
) -> Any:
    arguments = unless_it_fails(lambda: signature(*args, **kwargs))  # torch words a wrong call better
    kind = isinstance(arguments, tuple) and proxies.plain_device_type(*arguments)
    if not (kind and isinstance(arguments, tuple)):
        return original(*args, **kwargs)
    writes = op_path.endswith("_") or holds_tensors(kwargs.get("out"))
    call = make_call(original, op_path=op_path, on_cpu=kind == "cpu", writes=writes)
    for rule in reversed(chain):
        if rule.checks_values or kind == "cuda":
            call = make_call(
                functools.partial(_spread, handler_for(rule, call)),
                op_path=op_path,
                on_cpu=kind == "cpu",
                writes=writes,
            )
    return call(*arguments[0], **{name: value for name, value in arguments[1].items() if value is not None})


def _spread(handler: Callable[[Args, Options], Any], /, *args: Any, **kwargs: Any) -> Any:
    return handler(args, kwargs)


def present() -> list[tuple[str, Signature, list[Rule]]]:
    found = []
    for names, signature, chain in PATCHES:
        needed = [rule for rule in chain if rule.is_needed()]
        for op_path in map(internals.dispatch.path_of, names.split()):
            original = proxies.original_at(op_path)
            # A Python function of that name calls one of the others, or only says that it was removed.
            if needed and original is not None and not isinstance(original, types.FunctionType):
                found.append((op_path, signature, needed))
    return found


def active_rules() -> list[Rule]:
    return [rule for *_, chain in present() for rule in chain]


def install(wanted: Sequence[Rule]) -> None:
    for op_path, signature, chain in present():
        if any(rule in wanted for rule in chain):
            proxies.replace(op_path, functools.partial(_serve, op_path, signature, chain))


remove = proxies.restore
