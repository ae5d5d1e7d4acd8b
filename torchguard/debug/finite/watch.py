"""`finite`: checks the loss when `backward()` is called, and the gradients before an optimizer steps."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable

import torch
import wrapt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import NonFiniteError
from ...explain import modules, tracebacks
from ...explain.non_finite import Phase, Source, kind_of, non_finite_error
from ...runtime import device, internals, job
from ...runtime.patching import Patches
from ...runtime.tensors import tensors_in
from ...state import policy
from ...state.faults import absorb
from ...state.log import logger
from ...state.policy import Policy
from . import search
from .optimizers import Optimizers, forecast, members
from .screening import ELSEWHERE, RULE, not_finite
from .sources import SourceFinder
from .tape import Tape

_UNTOUCHED = "The weights and the optimizer's state are as they were."


class Watch:
    def __init__(self, tape: Tape, optimizers: Optimizers, finder: SourceFinder) -> None:
        self._tape, self._optimizers, self._finder = tape, optimizers, finder
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()
        self._held: NonFiniteError | None = None  # in a distributed job: this rank's bad loss, until the step

    def start(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                patches = Patches()
                patches.wrap(torch.autograd, "backward", self._backward)
                self._undo.callback(patches.undo)
                self._undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)

    def stop(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    @internals.dynamo.never_compiled
    def _backward(self, backward: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        active = _watching()
        if active is not None:
            roots = args[0] if args else kwargs.get("tensors")
            _raise_what_is_found(active, lambda: self._check_losses(active, roots))
        return backward(*args, **kwargs)

    def _check_losses(self, active: Policy, roots: Any) -> NonFiniteError | None:
        # With more elements it is an activation, as in a pipeline, and may hold -inf on purpose.
        losses = [tensor for tensor in tensors_in(roots) if tensor.numel() == 1]
        for at in not_finite(active, losses):
            loss = losses[at]
            source = self._finder.of_value(loss) or Source(Phase.FORWARD, "the forward pass")
            value = kind_of(internals.tensors.local_part(loss))
            error = non_finite_error(f"the loss is {value} at step {self._step_number(loss)}.", source)
            if not job.has_other_ranks():
                return error
            # Stopping here would leave the other ranks waiting for our gradients. With those, the NaN reaches them.
            logger.warning("torchguard: %s", str(error))
            self._held = error
        return None

    def _step_number(self, loss: Tensor) -> int:
        behind, own, sharded = search.parameters_behind(loss), [], [0]
        for optimizer, count in list(self._optimizers.steps_begun.items()):
            if any(id(parameter) in behind for parameter in members(optimizer)):
                own.append(count)
            elif job.groups_that_share(members(optimizer)):  # the loss leads to their gathered copies
                sharded.append(count)
        return max(own, default=sharded[-1]) + 1

    @internals.dynamo.never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """`args` begins with the optimizer. Returning arguments replaces those of the step."""
        active = _watching()
        if active is None:
            return None
        closure = _closure_among(args, kwargs)
        if closure is None:
            return self._check_step(active, optimizer)
        calls = 0

        @internals.dynamo.never_compiled
        def check_after(evaluate: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
            """The gradients come from it. Its later calls are a line search, which may try a point that overflows."""
            nonlocal calls
            calls += 1
            if calls > 1:
                with policy.without_finite():
                    return evaluate(*args, **kwargs)
            loss = evaluate(*args, **kwargs)
            self._check_step(active, optimizer)
            return loss

        checked = wrapt.FunctionWrapper(closure, check_after)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (optimizer, checked, *args[2:]), kwargs

    def _check_step(self, active: Policy, optimizer: Optimizer) -> None:
        try:
            _raise_what_is_found(active, lambda: self._check_gradients(active, optimizer))
        finally:
            self._held = None
            self._tape.next_step()

    def _check_gradients(self, active: Policy, optimizer: Optimizer) -> NonFiniteError | None:
        step = self._optimizers.begin_step(optimizer)
        if getattr(optimizer, "found_inf", None) is not None:
            return None  # a GradScaler has told a fused optimizer to skip the step if they overflowed
        with_gradients = [parameter for parameter in members(optimizer) if parameter.grad is not None]
        at_risk = forecast(optimizer)
        tensors = [*(parameter.grad for parameter in with_gradients), *(outlook for _, outlook in at_risk)]
        groups = job.groups_that_share(members(optimizer))
        bad = not_finite(active, tensors, groups, is_bad_here=self._held is not None)
        if self._held is not None and (bad or groups):
            return self._held
        if not bad:
            return None
        name = type(optimizer).__name__
        if bad == [ELSEWHERE]:
            source = Source(Phase.BACKWARD, "another rank, whose own error says more", advice=None)
        elif bad[0] < len(with_gradients):
            spoilt = [with_gradients[at] for at in bad if at < len(with_gradients)]
            source = self._finder.of_gradients(spoilt, with_gradients)
        else:
            parameter, _ = at_risk[bad[0] - len(with_gradients)]
            return self._foreseen(name, parameter, step)
        headline = f"a gradient is not finite at step {step}, so {name} did not step. {_UNTOUCHED}"
        return non_finite_error(headline, source)

    def _foreseen(self, optimizer_name: str, parameter: Tensor, step: int) -> NonFiniteError:
        blame = self._optimizers.blame_for(parameter)
        assert blame is not None
        label, owner = search.owner_of(parameter, modules.all_models())
        headline = f"{optimizer_name} would write NaN or inf into {label} at step {step}. {_UNTOUCHED}"
        return non_finite_error(
            headline, Source(Phase.OPTIMIZER, blame.why, optimizer_name, owner, advice=blame.advice)
        )


def _closure_among(args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """An optimizer's `step` may take something else that can be called, such as the model."""
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    return closure if callable(closure) and not isinstance(closure, torch.nn.Module) else None


def _watching() -> Policy | None:
    active = policy.current()
    if active is None or active.finite is None or internals.autograd.is_in_backward():
        return None
    return None if internals.modes.is_tracing() or device.is_capturing() else active


def _raise_what_is_found(active: Policy, look: Callable[[], NonFiniteError | None]) -> None:
    found = None
    with policy.own_work(), device.waits_allowed(), internals.modes.unobserved(), torch.no_grad():
        active.count_check(RULE)
        try:
            found = look()
        except Exception as error:
            if device.is_kernel_failure(error):
                raise
            absorb(error, "looking for NaN")
    if found is not None:
        active.count_error(RULE)
        logger.info("%s", str(found))
        tracebacks.prepare_to_raise()
        try:
            raise found
        finally:
            del found  # a cycle through this frame would keep the batch alive after the handler ends
