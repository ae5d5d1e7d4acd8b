"""What `finite` checks: the loss, the gradients and a scaler's scale. Each check returns the error to raise, if any."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..errors import NonFiniteError
from ..introspect import modules, objects
from ..introspect.graphs import op_of
from ..introspect.model_tree import ModelTree
from ..introspect.values import is_bad
from ..runtime import internals, job, stack
from ..runtime.tensors import tensors_in
from ..state.internal_errors import attempt
from ..state.log import logger
from ..state.policy import Policy
from . import ops, weights
from .all_finite import ELSEWHERE, not_finite
from .finder import SourceFinder
from .optimizers import Optimizers, OptimizerStep, forecast, members
from .source import Phase, Source, kind_of, non_finite_error

_UNTOUCHED = "The weights and the optimizer's state are as they were."
_SHARDS_MAY_DIFFER = "Other ranks may have stepped their own shards, so go on from a checkpoint."


class Checks:
    def __init__(self, optimizers: Optimizers, finder: SourceFinder) -> None:
        self._optimizers, self._finder = optimizers, finder
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()  # that have scaled a loss
        self._bad_loss: NonFiniteError | None = None  # in a distributed job: this rank's, until the step

    def of_losses(self, active: Policy, roots: Any) -> NonFiniteError | None:
        # With more elements it is an activation, as in a pipeline, and may hold -inf on purpose.
        losses = [tensor for tensor in tensors_in(roots) if tensor.numel() == 1]
        for at in not_finite(active, losses):
            loss = losses[at]
            if attempt(functools.partial(may_be_scaled_too_far, loss, self.scalers)):
                continue
            found = attempt(functools.partial(self._finder.of_value, loss))
            source = self._finder.with_its_batch(found or Source(Phase.FORWARD, "the forward pass"))
            value = kind_of(internals.tensors.local_part(loss))
            step = attempt(functools.partial(self._step_number, loss))
            error = non_finite_error(f"the loss is {value}{f' at step {step}' if step else ''}.", source)
            if not job.has_other_ranks():
                return error
            # Stopping here would leave the other ranks waiting for our gradients. With those, the NaN reaches them.
            logger.warning("torchguard: %s", str(error))
            self._bad_loss = error
        return None

    def forget_the_loss(self) -> None:
        self._bad_loss = None

    def _step_number(self, loss: Tensor) -> int:
        behind, own, others = ops.parameters_behind(loss), [], [0]
        for optimizer, count in list(self._optimizers.steps_begun.items()):
            if any(id(parameter) in behind for parameter in members(optimizer)):
                own.append(count)
            elif job.has_other_ranks():  # the loss leads to gathered copies of its shards
                others.append(count)
        return max(own, default=others[-1]) + (not self._optimizers.is_iterating)

    def of_the_scale(self, scaler: Any, optimizer: Optimizer) -> NonFiniteError | None:
        if not has_given_up(scaler, optimizer):
            return None
        with_gradients = [parameter for parameter in members(optimizer) if parameter.grad is not None]
        spoilt = [parameter for parameter in with_gradients if is_bad(parameter.grad)]
        headline = (
            f"a gradient is not finite even at a scale of {scaler.get_scale():.3g}, so no smaller scale can help. "
            f"The GradScaler would skip every step of {type(optimizer).__name__}."
        )
        return non_finite_error(headline, self._source_of_gradients(spoilt, with_gradients))

    def of_gradients(self, active: Policy, optimizer: Optimizer, step: OptimizerStep) -> NonFiniteError | None:
        with_gradients = [parameter for parameter in members(optimizer) if parameter.grad is not None]
        at_risk = forecast(optimizer)
        tensors = [*(parameter.grad for parameter in with_gradients), *(outlook for _, outlook in at_risk)]
        groups = job.groups_that_share(members(optimizer))
        bad = not_finite(active, tensors, groups, is_bad_here=self._bad_loss is not None)
        may_be_alone = job.has_other_ranks() and not groups and not internals.autograd.is_in_backward()
        if bad and may_be_alone and attempt(lambda: _are_replicated(with_gradients)):
            may_be_alone = False
        outcome = _outcome(type(optimizer).__name__, step, may_be_alone)
        if self._bad_loss is not None and (bad or groups):
            error, self._bad_loss = self._bad_loss, None
        elif not bad:
            error = None
        elif bad == [ELSEWHERE]:
            error = _of_another_rank(f"a gradient is not finite at step {step.number}, {outcome}")
        elif bad[0] < len(with_gradients):
            source = self._source_of_gradients(
                [with_gradients[at] for at in bad if at < len(with_gradients)], with_gradients
            )
            error = non_finite_error(f"a gradient is not finite at step {step.number}, {outcome}", source)
        else:
            parameter, _ = at_risk[bad[0] - len(with_gradients)]
            error = self._foreseen(type(optimizer).__name__, parameter, step, outcome)
        return error

    def of_weights(self, optimizer: Optimizer) -> NonFiniteError | None:
        if not any(is_bad(parameter, may_be_a_mask=True) for parameter in members(optimizer)):
            return None
        name = type(optimizer).__name__
        source = Source(Phase.OPTIMIZER, "its line search", name, advice="Load the weights again, and lower lr.")
        return non_finite_error(f"{name} has written NaN or inf into the weights.", source)

    def _source_of_gradients(self, spoilt: Sequence[Tensor], every: Sequence[Tensor]) -> Source:
        found = attempt(lambda: self._finder.of_gradients(spoilt, every)) if spoilt else None
        source = found or Source(Phase.BACKWARD, "the backward pass")
        if job.has_other_ranks() and not source.lines and source.advice:
            source.more.append(("ranks", "gradients are combined across ranks, so it may have begun on another"))
        return self._finder.with_its_batch(source, passes=self._optimizers.backward_passes)

    def _foreseen(self, optimizer_name: str, parameter: Tensor, step: OptimizerStep, outcome: str) -> NonFiniteError:
        underflow = self._optimizers.underflow_in(parameter)
        assert underflow is not None
        label, owner = weights.owner_of(parameter, modules.models_in(stack.frames()))
        headline = f"{optimizer_name} would write NaN or inf into {label} at step {step.number}, {outcome}"
        return non_finite_error(
            headline, Source(Phase.OPTIMIZER, underflow.why, optimizer_name, owner, advice=underflow.advice)
        )


def _are_replicated(parameters: Sequence[Tensor]) -> bool:
    """Whether DDP is known to give every rank the same gradients for them."""
    found = (member.module for member in modules.models_in(stack.frames()).members.values())
    wrappers = ModelTree(module for module in found if objects.is_a(module, DistributedDataParallel))
    return all(id(parameter) in wrappers.users for parameter in parameters)


def _outcome(name: str, step: OptimizerStep, may_be_alone: bool) -> str:
    if step.is_a_later_iteration:
        return f"so {name} stopped. The earlier iterations of this step have already moved the weights."
    if internals.autograd.is_in_backward():
        return f"so {name} did not step. Other optimizers in this backward pass may have stepped already."
    if may_be_alone:
        return f"so {name} did not step on this rank. {_SHARDS_MAY_DIFFER}"
    if step.follows_another:
        return f"so {name} did not step. Other parameters may have been stepped since the last backward pass."
    return f"so {name} did not step. {_UNTOUCHED}"


def _of_another_rank(headline: str) -> NonFiniteError:
    return non_finite_error(headline, Source(Phase.BACKWARD, "another rank, whose own error says more", advice=None))


HOPELESS_SCALE = 2.0**-24  # the least float16, so that with any less even the loss's own gradient is 0
_MOST_NODES = 4  # the program may divide the scaled loss, or add to it


def may_be_scaled_too_far(loss: Tensor, scalers: Iterable[Any]) -> bool:
    """A float16 loss of 1 overflows at the usual first scale. The scaler then skips the step, and lowers its scale."""
    if loss.dtype != torch.float16 or not loss.isinf().all():
        return False
    products = (node for node in ops.nodes_behind(loss, _MOST_NODES) if op_of(node) == "mul")
    factors = [tensor for node in products for _, tensor in internals.autograd.saved_tensors(node)]
    scales = (internals.training.scale_of(scaler) for scaler in scalers)
    return any(scale is not None and scale.data_ptr() == factor.data_ptr() for scale in scales for factor in factors)


def has_given_up(scaler: Any, optimizer: Any) -> bool:
    """After a `step` that may have been skipped. It waits once."""
    flags, scale = internals.training.overflow_flags(scaler, optimizer), internals.training.scale_of(scaler)
    if not flags or scale is None:
        return False
    has_overflowed = torch.stack([flag.to(scale.device).reshape(()) for flag in flags]).any()
    return bool(has_overflowed & (scale <= HOPELESS_SCALE))
