"""`finite`: hooks the checks into `backward()`, and into the steps of optimizers and scalers."""

from __future__ import annotations

import threading
from typing import Any, Callable

import torch
import wrapt
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..errors import NonFiniteError
from ..messages import tracebacks
from ..runtime import backward, device, internals, job
from ..runtime.backward import BackwardPass
from ..runtime.calls import current_policy
from ..runtime.patching import Patches, SharedPatches
from ..state import policy
from ..state.internal_errors import absorb
from ..state.log import logger
from ..state.policy import Policy
from .all_finite import RULE
from .checks import Checks
from .finder import SourceFinder
from .op_log import OpLog
from .optimizers import (
    Optimizers,
    OptimizerStep,
    after_the_step,
    base_that_it_calls,
    is_within_its_own_step,
    steps_to_every_point,
)


class Watch:
    def __init__(self, op_log: OpLog, optimizers: Optimizers, finder: SourceFinder) -> None:
        self._op_log, self._optimizers, self._checks = op_log, optimizers, Checks(optimizers, finder)
        self.hooks = SharedPatches(self._hook)
        self.step_hooks = Patches()
        self._gradient_checks = 0

    def _hook(self, patches: Patches) -> None:
        backward.watch(patches, self._backward, may_refuse=True)
        patches.wrap(internals.training.SCALER, "scale", self._scale)
        patches.wrap(internals.training.SCALER, "step", self._scaler_step)
        if not self.step_hooks:
            self.step_hooks.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
            self.step_hooks.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        # Taking one off while another thread runs the hooks would fail its step, so then they stay until `disable()`.
        patches.on_undo(lambda: self.step_hooks.undo() if threading.active_count() == 1 else None)

    def _backward(self, run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
        active = _watching() if backward_pass.accumulates else None
        if active is not None and not internals.autograd.is_in_backward():
            _raise_what_is_found(active, lambda: self._checks.of_losses(active, backward_pass.roots))
            self._optimizers.begin_backward()
            if active.finite is policy.FiniteLevel.OP:
                self._op_log.begin_backward()
        return run()

    @internals.dynamo.never_compiled
    def _scale(self, scale: Callable[..., Any], scaler: Any, args: Any, kwargs: Any) -> Any:
        self._checks.scalers.add(scaler)
        return scale(*args, **kwargs)

    @internals.dynamo.never_compiled
    def _scaler_step(self, step: Callable[..., Any], scaler: Any, args: Any, kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs.get("optimizer")
        checks_before = self._gradient_checks
        result = step(*args, **kwargs)
        active = _watching()
        # If the gradients were checked, the scaler had found them finite.
        if active is not None and isinstance(optimizer, Optimizer) and self._gradient_checks == checks_before:
            _raise_what_is_found(active, lambda: self._checks.of_the_scale(scaler, optimizer))
            self._optimizers.skip_step()
        return result

    @internals.dynamo.never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """`args` begins with the optimizer. Returning arguments replaces those of the step."""
        active = _watching()
        if active is None or is_within_its_own_step(optimizer):
            return None
        own_hooks = internals.training.own_pre_hooks(optimizer)
        if not own_hooks:
            return self._prepare_step(active, optimizer, args, kwargs)
        key, last_hook = list(own_hooks.items())[-1]

        @internals.dynamo.never_compiled
        def then_ours(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            """Its own hooks may clean the gradients, and they run after this global one."""
            own_hooks[key] = last_hook
            changed = last_hook(optimizer, args, kwargs)
            is_watched = _watching() is not None
            return (is_watched and self._prepare_step(active, optimizer, *(changed or (args, kwargs)))) or changed

        if getattr(last_hook, "__name__", None) != then_ours.__name__:  # left there if an earlier hook has raised
            own_hooks[key] = then_ours
        return None

    @internals.dynamo.never_compiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """The trial points of a line search are not checked, so the point where it ends is."""
        if type(optimizer) is torch.optim.LBFGS and not steps_to_every_point(optimizer) and (active := _watching()):
            _raise_what_is_found(active, lambda: self._checks.of_weights(optimizer))

    def _prepare_step(self, active: Policy, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if kwargs.get("grad_scaler") is not None or getattr(optimizer, "found_inf", None) is not None:
            self._optimizers.begin_step(optimizer)  # a GradScaler has left it to the optimizer to skip the step
            self._end_step()
            return None
        closure = _closure_among(args, kwargs)
        if closure is None:
            return self._check_step(active, optimizer, may_be_cleaned=not job.has_other_ranks())
        calls = 0

        @internals.dynamo.never_compiled
        def check_after(evaluate: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
            """The gradients come from it. In a line search, a later call may try a point that overflows."""
            nonlocal calls
            calls += 1
            if calls > 1 and not steps_to_every_point(optimizer):
                with policy.without_finite():
                    return evaluate(*args, **kwargs)
            self._optimizers.is_iterating = calls > 1
            try:
                loss = evaluate(*args, **kwargs)
            finally:
                self._optimizers.is_iterating = False
            self._check_step(active, optimizer, is_first_call=calls == 1)
            return loss

        checked = wrapt.FunctionWrapper(closure, check_after)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (optimizer, checked, *args[2:]), kwargs

    def _check_step(
        self, active: Policy, optimizer: Optimizer, is_first_call: bool = True, may_be_cleaned: bool = False
    ) -> None:
        self._gradient_checks += 1
        step = self._optimizers.begin_step(optimizer) if is_first_call else self._optimizers.iterate(optimizer)

        def look() -> NonFiniteError | None:
            error = self._checks.of_gradients(active, optimizer, step)
            base = base_that_it_calls(optimizer) if error and may_be_cleaned else None
            if base is None:
                return error
            self._check_again_in(base, active, optimizer, step)
            return None

        try:
            _raise_what_is_found(active, look)
        finally:
            self._end_step()

    def _check_again_in(self, base: type, active: Policy, optimizer: Optimizer, step: OptimizerStep) -> None:
        patches = Patches()

        @internals.dynamo.never_compiled
        def check_first(base_step: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
            if instance is optimizer:
                patches.undo()
                _raise_what_is_found(active, lambda: self._checks.of_gradients(active, optimizer, step))
            return base_step(*args, **kwargs)

        patches.wrap(base, "step", check_first)
        after_the_step(optimizer, patches.undo)

    def _end_step(self) -> None:
        if not internals.autograd.is_in_backward():  # there, each parameter has an optimizer of its own
            self._checks.forget_the_loss()
            self._op_log.next_step()


def _closure_among(args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """An optimizer's `step` may take something else that can be called, such as the model."""
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    return closure if callable(closure) and not isinstance(closure, torch.nn.Module) else None


def _watching() -> Policy | None:
    active = current_policy()
    if active is None or active.finite is None:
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
