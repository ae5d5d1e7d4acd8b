"""Backward formulas that leave out their own checks under any dispatch mode. They run without ours.

For complex matrices, `eig`, `eigh` and `svd` refuse a loss that depends on the phase of a vector.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch

from ...introspect import graphs
from ...introspect.graphs import name_of_node
from ...runtime import internals
from ...runtime.tensors import tensors_in
from . import OpCall, OpLog, storage_of
from .mode import Mode, is_logging, out_of_sight
from .plans import Plan, Treatment

CHECKING_NODES = ("LinalgEigBackward0", "LinalgEighBackward0", "LinalgSvdBackward0")
_NEAREST_NODES = 32  # are always looked at, since the forward pass may have run before the op log did


@contextlib.contextmanager
def unhindered(op_log: OpLog, roots: Any) -> Iterator[None]:
    """Around a backward pass."""
    most = graphs.MOST_NODES if op_log.has_seen_a_decomposition else _NEAREST_NODES
    with contextlib.ExitStack() as hooks:
        with internals.modes.no_torch_function():
            nodes = list(graphs.nodes_from([root.grad_fn for root in tensors_in(roots)], most))
        for node in nodes:
            if type(node).__name__ in CHECKING_NODES:
                aside = _SteppingAside(op_log, node)
                hooks.callback(node.register_prehook(aside.before).remove)
                hooks.callback(node.register_hook(aside.after).remove)
        yield


class _SteppingAside:
    """The engine restores the stack of modes for each node, so a formula that raises leaves nothing amiss."""

    def __init__(self, op_log: OpLog, node: Any) -> None:
        self._op_log, self._formula = op_log, node.name()
        self._origin = op_log.call_site_of(internals.autograd.sequence_number(node))
        self._mode: Mode | None = None

    def before(self, gradients: Any) -> None:
        is_complex = any(gradient.is_complex() for gradient in tensors_in(gradients))
        if is_complex and type(internals.modes.innermost_dispatch_mode()) is Mode:
            self._mode = internals.modes.pop_dispatch_mode()

    def after(self, results: Any, gradients: Any) -> None:
        mode, self._mode = self._mode, None
        if mode is not None:
            if is_logging():
                out_of_sight(True, self._log_as_one_op, results, gradients)
            internals.modes.push_dispatch_mode(mode)

    def _log_as_one_op(self, results: Any, gradients: Any) -> None:
        with torch.no_grad():
            stored = ((tensor, storage_of(tensor)) for tensor in tensors_in(gradients))
            operands = [self._op_log.operand(tensor, storage) for tensor, storage in stored if storage is not None]
            name = name_of_node(self._formula)
            call = OpCall(Plan(Treatment.LOG, name, name), (), operands, False, self._origin, self._formula)
            for tensor in tensors_in(results):
                if (storage := storage_of(tensor)) is not None:
                    self._op_log.add_result(tensor, storage, call)
