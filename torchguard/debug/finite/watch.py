"""`finite`: checks the loss when `backward()` is called, and the gradients before an optimizer steps."""

from __future__ import annotations

import contextlib
import functools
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
from ...runtime.calls import current_policy
from ...runtime.patching import Patches
from ...runtime.tensors import tensors_in
from ...state import policy
from ...state.faults import absorb, attempt
from ...state.log import logger
from ...state.policy import Policy
from . import scaling, search
from .optimizers import Optimizers, forecast, is_within_its_own_step, members, steps_to_every_point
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
        self._gradient_checks = 0
        self._held: NonFiniteError | None = None  # in a distributed job: this rank's bad loss, until the step

    def start(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                patches = Patches()
                patches.wrap(torch.autograd, "backward", self._backward)
                patches.wrap(internals.scalers.SCALER, "step", self._scaler_step)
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
        if active is not None and not internals.autograd.is_in_backward():
            roots = args[0] if args else kwargs.get("tensors")
            _raise_what_is_found(active, lambda: self._check_losses(active, roots))
        return backward(*args, **kwargs)

    def _check_losses(self, active: Policy, roots: Any) -> NonFiniteError | None:
        # With more elements it is an activation, as in a pipeline, and may hold -inf on purpose.
        losses = [tensor for tensor in tensors_in(roots) if tensor.numel() == 1]
        for at in not_finite(active, losses):
            loss = losses[at]
            if attempt(functools.partial(scaling.may_be_scaled_too_far, loss)):
                continue
            source = attempt(functools.partial(self._finder.of_value, loss)) or Source(
                Phase.FORWARD, "the forward pass"
            )
            value = kind_of(internals.tensors.local_part(loss))
            step = attempt(functools.partial(self._step_number, loss))
            error = non_finite_error(f"the loss is {value}{f' at step {step}' if step else ''}.", source)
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
    def _scaler_step(self, step: Callable[..., Any], scaler: Any, args: Any, kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs.get("optimizer")
        checks_before = self._gradient_checks
        result = step(*args, **kwargs)
        active = _watching()
        # If the gradients were checked, the scaler had found them finite.
        if active is not None and isinstance(optimizer, Optimizer) and self._gradient_checks == checks_before:
            _raise_what_is_found(active, lambda: self._check_the_scale(scaler, optimizer))
        return result

    def _check_the_scale(self, scaler: Any, optimizer: Optimizer) -> NonFiniteError | None:
        if not scaling.has_given_up(scaler, optimizer):
            return None
        with_gradients = [parameter for parameter in members(optimizer) if parameter.grad is not None]
        spoilt = [parameter for parameter in with_gradients if search.is_bad(parameter.grad)]
        headline = (
            f"a gradient is not finite even at a scale of {scaler.get_scale():.3g}, so no smaller scale can help. "
            f"The GradScaler would skip every step of {type(optimizer).__name__}."
        )
        return non_finite_error(headline, self._source_of_gradients(spoilt, with_gradients))

    def _source_of_gradients(self, spoilt: list[Tensor], every: list[Tensor]) -> Source:
        source = attempt(lambda: self._finder.of_gradients(spoilt, every)) if spoilt else None
        return source or Source(Phase.BACKWARD, "the backward pass")

    @internals.dynamo.never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """`args` begins with the optimizer. Returning arguments replaces those of the step."""
        active = _watching()
        if active is None or is_within_its_own_step(optimizer):
            return None
        own_hooks = internals.optimizers.own_pre_hooks(optimizer)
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

    def _prepare_step(self, active: Policy, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if kwargs.get("grad_scaler") is not None or getattr(optimizer, "found_inf", None) is not None:
            self._optimizers.begin_step(optimizer)  # a GradScaler has left it to the optimizer to skip the step
            self._end_step()
            return None
        closure = _closure_among(args, kwargs)
        if closure is None:
            return self._check_step(active, optimizer)
        calls = 0

        @internals.dynamo.never_compiled
        def check_after(evaluate: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
            """The gradients come from it. In a line search, a later call may try a point that overflows."""
            nonlocal calls
            calls += 1
            if calls > 1 and not steps_to_every_point(optimizer):
                with policy.without_finite():
                    return evaluate(*args, **kwargs)
            loss = evaluate(*args, **kwargs)
            self._check_step(active, optimizer, is_first_call=calls == 1)
            return loss

        checked = wrapt.FunctionWrapper(closure, check_after)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (optimizer, checked, *args[2:]), kwargs

    def _check_step(self, active: Policy, optimizer: Optimizer, is_first_call: bool = True) -> None:
        self._gradient_checks += 1
        try:
            _raise_what_is_found(active, lambda: self._check_gradients(active, optimizer, is_first_call))
        finally:
            self._end_step()

    def _end_step(self) -> None:
        if not internals.autograd.is_in_backward():  # there, each parameter has an optimizer of its own
            self._held = None
            self._tape.next_step()

    def _check_gradients(self, active: Policy, optimizer: Optimizer, is_first_call: bool) -> NonFiniteError | None:
        step = self._optimizers.begin_step(optimizer) if is_first_call else self._optimizers.steps_begun[optimizer]
        with_gradients = [parameter for parameter in members(optimizer) if parameter.grad is not None]
        at_risk = forecast(optimizer)
        tensors = [*(parameter.grad for parameter in with_gradients), *(outlook for _, outlook in at_risk)]
        groups = job.groups_that_share(members(optimizer))
        bad = not_finite(active, tensors, groups, is_bad_here=self._held is not None)
        if self._held is not None and (bad or groups):
            held, self._held = self._held, None
            return held
        if not bad:
            return None
        name = type(optimizer).__name__
        if bad == [ELSEWHERE]:
            source = Source(Phase.BACKWARD, "another rank, whose own error says more", advice=None)
        elif bad[0] < len(with_gradients):
            spoilt = [with_gradients[at] for at in bad if at < len(with_gradients)]
            source = self._source_of_gradients(spoilt, with_gradients)
        else:
            parameter, _ = at_risk[bad[0] - len(with_gradients)]
            return self._foreseen(name, parameter, step)
        if not is_first_call:
            outcome = f"so {name} stopped. The earlier iterations of this step have already moved the weights."
        elif internals.autograd.is_in_backward():
            outcome = f"so {name} did not step. Other optimizers in this backward pass may have stepped already."
        else:
            outcome = f"so {name} did not step. {_UNTOUCHED}"
        return non_finite_error(f"a gradient is not finite at step {step}, {outcome}", source)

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
