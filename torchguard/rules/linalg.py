"""Solvers. Each is split where a limit is known, and rerun on the CPU when the GPU's routine fails."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from torch import Tensor

from ..calls import Call
from ..explain.rerouting import ON_CPU
from ..fallbacks.cpu import on_cpu
from ..fallbacks.split import Axis, split
from ..fallbacks.tiles import Shape, broadcast, product
from ..limits import Limit
from ..policy import Policy
from .rerouting import Detour, exceeded, reroutes


def _is_square(matrices: Tensor) -> bool:
    return matrices.dim() >= 2 and matrices.size(-1) == matrices.size(-2)


def _batch_axes(batch: Sequence[int], operands: int) -> list[Axis]:
    return [Axis(size, [dim] * operands, dim) for dim, size in enumerate(batch)]


def _split_or_cpu(
    function: Callable[..., Any], operands: Sequence[Tensor], axes: Sequence[Axis], fits: Callable[[Shape], bool]
) -> Any:
    try:
        return split(function, operands, axes, fits)
    except RuntimeError as error:
        if "atch element" not in str(error):
            raise
    return on_cpu(function, *operands)  # torch numbered a bad matrix within its piece; let it count in the whole


def _by_batch(rule: str, call: Call, matrices: Tensor, *rest: Any, **options: Any) -> Detour | None:
    limit = exceeded(rule, batch=product(matrices.shape[:-2])) if _is_square(matrices) else None
    if limit is None:
        return None

    def fits(piece: Shape) -> bool:
        return exceeded(rule, batch=product(piece) * (1 if limit.certain else 2)) is None  # keep clear of a vague limit

    axes = _batch_axes(matrices.shape[:-2], 1)
    return Detour(limit, lambda: _split_or_cpu(lambda piece: call(piece, *rest, **options), [matrices], axes, fits))


@reroutes("inverse", "linalg_inv_ex linalg_inv_ex.inverse", recovers=True)
def inverse(call: Call, policy: Policy, A: Tensor, **options: Any) -> Detour | None:
    """`inverse`, `linalg.inv`, `inv_ex`: split by batch; on the CPU if the solver fails."""
    return _by_batch("inverse", call, A, **options)


@reroutes("cholesky", "linalg_cholesky_ex linalg_cholesky_ex.L cholesky cholesky.out", recovers=True)
def cholesky(call: Call, policy: Policy, A: Tensor, *rest: Any, **options: Any) -> Detour | None:
    """`cholesky`, `cholesky_ex`: on the CPU if the solver fails."""
    return _by_batch("cholesky", call, A, *rest, **options)


@reroutes("eigh", "linalg_eigh linalg_eigh.eigvals linalg_eigvalsh linalg_eigvalsh.out", recovers=True)
def eigh(call: Call, policy: Policy, A: Tensor, *rest: Any) -> Detour | None:
    """`eigh`, `eigvalsh`: split by batch; on the CPU if the solver fails."""
    return _by_batch("eigh", call, A, *rest)


def _solve_limit(A: Tensor, batch: Sequence[int], right_hand_sides: int) -> Limit | None:
    return exceeded(
        "solve", batch=product(batch), batched=bool(batch), order=A.size(-1), right_hand_sides=right_hand_sides
    )


@reroutes("solve", "linalg_solve_ex linalg_solve_ex.out", recovers=True)
def solve(call: Call, policy: Policy, A: Tensor, B: Tensor, **options: Any) -> Detour | None:
    """`linalg.solve`, `solve_ex`: split by batch; on the CPU if the solver fails or no piece is small enough."""
    own_dims = 1 if B.dim() == 1 or B.shape == A.shape[:-1] else 2  # torch's test for a batch of vectors
    batch = broadcast(A.shape[:-2], B.shape[:-own_dims])
    if not _is_square(A) or not B.dim() or batch is None:
        return None
    right_hand_sides = B.size(-1) if own_dims == 2 else 1
    limit = _solve_limit(A, batch, right_hand_sides)
    function = functools.partial(call, **options)

    def fits(piece: Shape) -> bool:
        return _solve_limit(A, piece, right_hand_sides) is None

    def in_pieces() -> Any:
        operands = A.expand(*batch, *A.shape[-2:]), B.expand(*batch, *B.shape[-own_dims:])
        result = _split_or_cpu(function, operands, _batch_axes(batch, 2), fits)
        if not isinstance(result, tuple):
            return result
        unexpanded = (0,) * (len(batch) + 2 - A.dim()) + tuple(map(slice, A.shape[:-2]))
        return type(result)((result[0], result[1][unexpanded]))  # `info` has one entry for each matrix of A

    if limit is not None and not fits((1,) * len(batch)):
        return Detour(limit, lambda: on_cpu(function, A, B), ON_CPU)
    return Detour(limit, in_pieces) if limit else None


@reroutes("solve", "", recovers=True)
def legacy_solve(call: Call, policy: Policy, B: Tensor, A: Tensor, *pivots: Tensor) -> Detour | None:
    """Before torch 2.4, also `torch.solve` and `torch.lu_solve`."""
    batch = broadcast(A.shape[:-2], B.shape[:-2])
    limit = _solve_limit(A, batch, B.size(-1)) if _is_square(A) and B.dim() >= 2 and batch is not None else None
    return Detour(limit, lambda: on_cpu(call, B, A, *pivots), ON_CPU) if limit else None


@reroutes("solve_triangular", "linalg_solve_triangular linalg_solve_triangular.out", recovers=True)
def solve_triangular(call: Call, policy: Policy, A: Tensor, B: Tensor, **options: Any) -> Detour | None:
    """`linalg.solve_triangular`: split by right-hand sides; on the CPU if the solver fails."""
    shape = broadcast(A.shape[:-2], B.shape[:-2])
    if not _is_square(A) or B.dim() < 2 or shape is None:
        return None
    batch, dim = product(shape), -1 if options.get("left", True) else -2
    batched_kernel = batch > 8 or A.size(-1) < 64  # torch loops over a few large matrices instead

    def limit_at(count: int) -> Limit | None:
        return exceeded("solve_triangular", batch=batch, batched_kernel=batched_kernel, right_hand_sides=count)

    limit, axes = limit_at(B.size(dim)), [Axis(B.size(dim), (None, dim), dim)]
    function = functools.partial(call, **options)
    return (
        Detour(limit, lambda: split(function, (A, B), axes, lambda piece: limit_at(piece[0]) is None))
        if limit
        else None
    )
