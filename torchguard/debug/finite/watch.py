"""`finite`: checks the loss when `backward()` is called, and the gradients before an optimizer steps."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import NonFiniteError
from ...explain import modules, tracebacks
from ...explain.non_finite import Phase, Source, kind_of, non_finite_error
from ...runtime import device, internals, job, stack
from ...runtime.patching import Patches
from ...runtime.tensors import holds_its_data, tensors_in
from ...state import policy
from ...state.faults import absorb
from ...state.log import logger
from . import optimizers, search, sources, tape

RULE = "finite"  # as the report calls it

_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()
_held: list[NonFiniteError] = []  # in a distributed job: this rank's bad loss, until all ranks reach the step


def start() -> None:
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            patches = Patches()
            patches.wrap(torch.autograd, "backward", _backward)
            _undo.callback(patches.undo)
            _undo.callback(register_optimizer_step_pre_hook(_before_step).remove)


def stop() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _undo.close()


def _watching() -> policy.Policy | None:
    active = policy.current()
    return (
        active
        if active and active.finite and not internals.autograd.is_in_backward() and not device.is_capturing()
        else None
    )


def _members(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _step_number(loss: Tensor) -> int:
    ids, own, sharded = search.parameters_behind(loss), [], [0]
    for optimizer, count in list(optimizers.watched.items()):
        members = _members(optimizer)
        if any(id(each) in ids for each in members):
            own.append(count)
        elif job.groups_that_share(members):  # the loss leads to their gathered copies
            sharded.append(count)
    return max(own, default=sharded[-1]) + 1


@contextlib.contextmanager
def _looking(active: policy.Policy) -> Iterator[list[NonFiniteError]]:
    """The block adds the error that it finds. The caller raises it, so that this frame is not in its traceback."""
    found: list[NonFiniteError] = []
    with policy.own_work(), device.waits_allowed(), internals.modes.unobserved(), torch.no_grad():
        active.count_check(RULE)
        try:
            yield found
        except Exception as error:
            if device.is_kernel_failure(error):
                raise
            absorb(error, "looking for NaN")
    if found:
        active.count_error(RULE)
        logger.info("%s", str(found[0]))


def _raise(found: list[NonFiniteError]) -> None:
    if found:
        tracebacks.prepare_to_raise()
        raise found.pop()


@internals.dynamo.never_compiled
def _backward(backward: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    active = _watching()
    if active is not None:
        # With more elements it is an activation, as in a pipeline, and may hold -inf on purpose.
        losses = [each for each in tensors_in(args[0] if args else kwargs.get("tensors")) if each.numel() == 1]
        with _looking(active) as found:
            found += _check_losses(active, losses)
        _raise(found)
    return backward(*args, **kwargs)


def _check_losses(active: policy.Policy, losses: Sequence[Tensor]) -> list[NonFiniteError]:
    for at in _not_finite(active, losses):
        loss = losses[at]
        source = sources.of_value(loss) or Source(Phase.FORWARD, "the forward pass")
        error = non_finite_error(
            f"the loss is {kind_of(internals.tensors.local_part(loss))} at step {_step_number(loss)}.", source
        )
        if not job.has_other_ranks():
            return [error]
        # Stopping here would leave the other ranks waiting for our gradients. With those, the NaN reaches them too.
        logger.warning("torchguard: %s", str(error))
        _held[:] = [error]
    return []


@internals.dynamo.never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    active = _watching()
    if active is None:
        return None
    closure = kwargs.get("closure", args[1] if args[1:] else None)
    if not callable(closure):
        return _check_step(active, optimizer)
    calls = 0

    @internals.dynamo.never_compiled
    def checked_closure() -> Any:
        """The gradients come from it. Its later calls are a line search, which may try a point that overflows."""
        nonlocal calls
        calls += 1
        if calls > 1:
            with policy.without_finite():
                return closure()
        loss = closure()
        _check_step(active, optimizer)
        return loss

    return (
        (args, {**kwargs, "closure": checked_closure})
        if "closure" in kwargs
        else ((args[0], checked_closure, *args[2:]), kwargs)
    )


def _check_step(active: policy.Policy, optimizer: Optimizer) -> None:
    with _looking(active) as found:
        found += _check_gradients(active, optimizer)
    _held.clear()
    tape.next_step()
    _raise(found)


def _check_gradients(active: policy.Policy, optimizer: Optimizer) -> list[NonFiniteError]:
    step = optimizers.watched[optimizer] = optimizers.watched.get(optimizer, 0) + 1
    if getattr(optimizer, "found_inf", None) is not None:
        return []  # a GradScaler has told a fused optimizer to skip the step if they overflowed
    members = _members(optimizer)
    parameters, forecast = [each for each in members if each.grad is not None], optimizers.forecast(optimizer)
    tensors = [*(each.grad for each in parameters), *(doomed for _, doomed in forecast)]
    groups = job.groups_that_share(members)
    bad = _not_finite(active, tensors, groups, bool(_held))
    name, outcome = type(optimizer).__name__, "The weights and the optimizer's state are as they were."
    if _held and (bad or groups):
        return _held[:]
    if not bad:
        return []
    if bad == [_ELSEWHERE]:
        source = Source(Phase.BACKWARD, "another rank, whose own error says more", advice=None)
    elif bad[0] < len(parameters):
        source = sources.of_gradients([parameters[at] for at in bad if at < len(parameters)], parameters)
    else:
        parameter = forecast[bad[0] - len(parameters)][0]
        blame, (label, owner) = optimizers.blame_for(parameter), search.owner_of(parameter, modules.all_models())
        assert blame is not None
        source = Source(Phase.OPTIMIZER, blame.why, name, owner, advice=blame.advice)
        return [non_finite_error(f"{name} would write NaN or inf into {label} at step {step}. {outcome}", source)]
    return [non_finite_error(f"a gradient is not finite at step {step}, so {name} did not step. {outcome}", source)]


_ELSEWHERE = -1


def _not_finite(
    active: policy.Policy, tensors: Sequence[Any], groups: Iterable[Any] = (), is_bad_here: bool = False
) -> list[int]:
    """Their positions, for one wait on each device and a few launches if there is none.

    Ranks that hold only shards vote in `groups`, because each sees different values.
    """
    stored = [_stored_values(internals.tensors.local_part(each)) for each in tensors]
    alike = collections.defaultdict(list)
    for each in stored:
        if holds_its_data(each) and (each.is_floating_point() or each.is_complex()):
            alike[each.device, each.dtype].append(each)
    totals: dict[torch.device, Tensor] = {}
    for (place, _), some in alike.items():
        norms = some if len(some) == 1 and not some[0].dim() else internals.ops.foreach("norm")(some)
        total = (norms[0] if len(norms) == 1 else torch.stack(norms).sum(dtype=torch.float32)).abs()
        totals[place] = total + totals[place] if place in totals else total
    if groups:  # the vote has to be exact, since a false alarm would stop the other ranks
        return _voted(active, stored, totals, groups, is_bad_here)
    for place in totals:
        if place.type != "cpu":
            active.count_wait(RULE, str(stack.site()))
    return [] if all(math.isfinite(total.item()) for total in totals.values()) else _exactly(stored)


def _stored_values(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else internals.tensors.parts_of_sparse(tensor)[-1]


def _exactly(tensors: Sequence[Tensor]) -> list[int]:
    """A norm can overflow although every value is finite."""
    return [at for at, each in enumerate(tensors) if holds_its_data(each) and not each.isfinite().all()]


def _voted(
    active: policy.Policy,
    stored: Sequence[Tensor],
    totals: dict[torch.device, Tensor],
    groups: Iterable[Any],
    is_bad_here: bool,
) -> list[int]:
    suspicions = [~total.isfinite() for total in totals.values()]
    if not job.any_rank([*suspicions, torch.tensor(is_bad_here)], groups):
        return []
    bad = _exactly(stored)
    return bad or [_ELSEWHERE] if job.any_rank([torch.tensor(bool(bad) or is_bad_here)], groups) else []
