"""Solvers. Each is split where a bug is known, and rerun on the CPU when the GPU's routine fails."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..checks.conditions import Condition
from ..checks.handlers import enforce_on
from ..checks.rule import value_rule
from ..messages.kinds import Kind
from ..reroute.rule import reroutes
from ..reroute.sizes import Sizes
from ..reroute.split import Axis, first_piece, split
from ..runtime.tensors import broadcast
from ..state.policy import own_work

_FAR_FROM_THE_CUTOFF = 100  # nearer to it, a QR and an SVD may rightly disagree about the rank


def _is_square(matrices: Tensor) -> bool:
    return matrices.dim() >= 2 and matrices.size(-1) == matrices.size(-2)


class _Matrices(Sizes):
    def __init__(self, A: Tensor, *_: Any, **__: Any) -> None:
        self.input, self.batch = A, math.prod(A.shape[:-2])

    def is_valid(self) -> bool:
        return _is_square(self.input)

    def axes(self) -> Sequence[Axis]:
        return [Axis(size, [dim], dim) for dim, size in enumerate(self.input.shape[:-2])]


@reroutes("inverse", "linalg_inv_ex linalg_inv_ex.inverse", recovers=True)
class inverse(_Matrices):
    """`inverse`, `linalg.inv`, `inv_ex`: split by batch; on the CPU if the solver fails."""


@reroutes("cholesky", "linalg_cholesky_ex linalg_cholesky_ex.L cholesky cholesky.out", recovers=True)
class cholesky(_Matrices):
    """`cholesky`, `cholesky_ex`: on the CPU if the solver fails."""


@reroutes("eigh", "linalg_eigh linalg_eigh.eigvals linalg_eigvalsh linalg_eigvalsh.out", recovers=True)
class eigh(_Matrices):
    """`eigh`, `eigvalsh`: split by batch; on the CPU if the solver fails."""


@reroutes("eigh", "_linalg_eigh", only_compiled=True)
class eigh_kernel(_Matrices):
    def axes(self) -> Sequence[Axis]:
        has_vectors = all(self.args[2:])
        return [Axis(size, [at], [at, at if has_vectors else None]) for at, size in enumerate(self.input.shape[:-2])]


class _System(Sizes):
    """A x = B, where the last `own_dims` of B belong to one system."""

    def __init__(self, A: Tensor, B: Tensor, own_dims: int = 2, columns_dim: int = -1) -> None:
        self.input, self.B, self.own_dims, self.columns_dim = A, B, own_dims, columns_dim
        self.batch_shape = broadcast(A.shape[:-2], B.shape[:-own_dims])
        self.batch = math.prod(self.batch_shape or ())
        self.right_hand_sides = B.size(columns_dim) if B.dim() >= own_dims == 2 else 1
        self.batched_size = max((*A.shape[-1:], self.right_hand_sides)) if self.batch_shape else 0

    @property
    def uses_batched_kernel(self) -> bool:
        return self.batch > 8 or self.input.size(-1) < 64  # torch loops over a few large matrices instead

    def is_valid(self) -> bool:
        return _is_square(self.input) and self.B.dim() >= self.own_dims and self.batch_shape is not None


class _Solve(_System):
    def __init__(self, A: Tensor, B: Tensor, **_: Any) -> None:
        super().__init__(A, B, 1 if B.dim() == 1 or B.shape == A.shape[:-1] else 2)  # torch's test for vectors


@reroutes("solve", "linalg_solve_ex linalg_solve_ex.out", recovers=True)
class solve(_Solve):
    """`linalg.solve`, `solve_ex`: split by batch; on the CPU if the solver fails or no piece is small enough."""

    def axes(self) -> Sequence[Axis]:
        shape = self.batch_shape or ()
        axes = []
        for dim, size in enumerate(shape):
            back = dim - len(shape)
            is_shared = self.input.dim() - 2 < -back or self.input.size(back - 2) == 1
            # `info` has one entry for each matrix of A.
            axes.append(Axis(size, [back - 2, back - self.own_dims], [dim, None if is_shared else back]))
        return axes


@reroutes("solve", "_linalg_solve_ex", only_compiled=True)
class solve_kernel(_Solve):
    """In compiled code, on the CPU."""


@reroutes("solve", "", recovers=True)
class legacy_solve(_System):
    """Before torch 2.4, also `torch.solve` and `torch.lu_solve`."""

    def __init__(self, B: Tensor, A: Tensor, *_: Any, **__: Any) -> None:
        super().__init__(A, B)


@reroutes("solve_triangular", "linalg_solve_triangular linalg_solve_triangular.out", recovers=True)
class solve_triangular(_System):
    """`linalg.solve_triangular`: split by right-hand sides; on the CPU if the solver fails."""

    form = "linalg"

    def __init__(self, A: Tensor, B: Tensor, *, left: bool = True, **_: Any) -> None:
        super().__init__(A, B, 2, -1 if left else -2)

    def axes(self) -> Sequence[Axis]:
        return [Axis(self.right_hand_sides, (None, self.columns_dim), self.columns_dim)]


@reroutes("solve_triangular", "triangular_solve triangular_solve.X")
class triangular_solve(_System):
    """`triangular_solve` is split likewise."""

    form = "legacy"

    def __init__(self, B: Tensor, A: Tensor, *_: Any, **__: Any) -> None:
        super().__init__(A, B)

    def axes(self) -> Sequence[Axis]:
        return [Axis(self.right_hand_sides, [-1], [-1, None])]


@reroutes("lstsq", "linalg_lstsq.out", inner=True)
class lstsq(Sizes):
    """`linalg.lstsq`: by an SVD, if the default driver has found too low a rank."""

    def __init__(
        self, A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None, **_: Any
    ) -> None:
        self.input, self.rcond, self.uses_gelsy = A, rcond, (driver or "gelsy").lower() == "gelsy"

    def went_wrong(self, result: Any, op: Callable[..., Any]) -> bool:
        """It takes stale memory for a list of columns that it may not move, and stops at the first dependent one."""
        A, rank = self.input, result[2]
        if not ((rank < min(A.shape[-2:])).any() and A.isfinite().all()):
            return False
        cutoff = max(self.rcond or 0, torch.finfo(A.dtype).eps * max(A.shape[-2:]))
        well_above = min(_FAR_FROM_THE_CUTOFF * cutoff, cutoff**0.5)  # a tall matrix has a cutoff near 1
        return bool((rank < torch.linalg.matrix_rank(A, rtol=well_above)).any())

    def rearranged(self, op: Callable[..., Any]) -> Any:
        solution, residuals, rank, singular_values = torch.linalg.lstsq(*self.args, driver="gelsd")
        return solution, residuals.new_empty(0), rank, singular_values.new_empty(0)  # gelsy gives neither


def _lu_pivots(LU: Tensor, pivots: Tensor) -> Iterator[Condition]:
    is_well_formed = LU.dim() >= 2 and pivots.shape == (*LU.shape[:-2], min(LU.shape[-2:]))
    if is_well_formed and pivots.dtype == torch.int32 and pivots.device == LU.device:
        yield Condition(Kind.PIVOT, "pivots", pivots, low=1, high=LU.size(-2), subject=LU)


@value_rule("pivots", "lu_unpack lu_unpack.out", "pivots", always_syncs=True, calls="scatter")
def lu_unpack(
    LU: Tensor, pivots: Tensor, data: bool = True, unpack_pivots: bool = True, **out: Any
) -> Iterator[Condition]:
    """`lu_unpack`, `lu_solve`: each pivot lies in [1, rows]."""
    if unpack_pivots:
        yield from _lu_pivots(LU, pivots)


@reroutes("solve", "", inner=True)
class large_lu_solve(_System):
    """`lu_solve`: split by batch."""

    def __init__(self, LU: Tensor, pivots: Tensor, B: Tensor, **_: Any) -> None:
        super().__init__(LU, B)

    def is_valid(self) -> bool:
        return super().is_valid() and self.args[1].shape == self.input.shape[:-1]

    def split(self, op: Any, fits: Any) -> Any:
        # Once, on the whole, so that a position is the user's and not a piece's.
        enforce_on(lu_solve, "torch.ops.aten.linalg_lu_solve.default", self.args, self.options)
        shape = self.batch_shape or ()
        backs = range(-len(shape), 0)
        axes = [Axis(shape[back], [back - 2, back - 1, back - 2], len(shape) + back) for back in backs]
        with own_work():
            return split(op, self.args, axes, lambda steps: fits(*first_piece(self.args, axes, steps)))


@value_rule(
    "pivots",
    "linalg_lu_solve linalg_lu_solve.out",
    "pivots",
    always_syncs=True,
    calls="gather scatter solve",
    behind=large_lu_solve,
)
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, **options: Any) -> Iterator[Condition]:
    if B.numel():
        yield from _lu_pivots(LU, pivots)


@value_rule("pivots", "linalg_ldl_solve linalg_ldl_solve.out", "pivots", always_syncs=True)
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, **options: Any) -> Iterator[Condition]:
    """`ldl_solve`: each pivot lies in [1, rows] or [-rows, -1]."""
    if _is_square(LD) and pivots.shape == LD.shape[:-1] and not pivots.is_floating_point() and B.numel():
        rows = LD.size(-1)
        is_bad = (pivots == 0) | (pivots.long().abs() > rows)
        yield Condition(Kind.BLOCK_PIVOT, "pivots", pivots, low=-rows, high=rows, marked=is_bad, subject=LD)
