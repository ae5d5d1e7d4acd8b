"""One call near a known bug: it takes a fallback, is refused, or runs as it is. Imported at the first of them."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Sequence

import torch

from ..messages import tracebacks
from ..messages.invocation import Invocation
from ..messages.text import first_line
from ..runtime import device, internals, stack
from ..runtime.calls import Args, Call, Options
from ..runtime.releases import dotted
from ..runtime.tensors import holds_tensors, map_tensors, tensors_in
from ..state import internal_errors, policy
from . import fallbacks, messages
from .fallbacks import on_cpu
from .known_bugs import INT32, NEVER, Fallback, KnownBug
from .recovery import SolverFailed, run_solver
from .rule import FallbackRule
from .sizes import Sizes


class FallbackCall:
    def __init__(
        self,
        rule: FallbackRule,
        rows: Sequence[KnownBug],
        call: Call,
        active: policy.Policy,
        args: Args,
        kwargs: Options,
    ) -> None:
        self.rule, self.rows, self.call, self.policy, self.args, self.kwargs = rule, rows, call, active, args, kwargs
        fills_out = call.writes and not getattr(rule.sizes, "writes_out_itself", False)
        self.outs = list(tensors_in(list(kwargs.values()))) if fills_out else []
        self.options = {key: value for key, value in kwargs.items() if not (self.outs and holds_tensors(value))}
        self.op = functools.partial(call if call.writes and not fills_out else call.functional or call, **self.options)

    def serve(self) -> Any:
        if not self.rule.recovers:
            return self.on_its_device()
        with policy.own_work():
            if any(_share_memory(out, tensor) for out in self.outs for tensor in tensors_in(self.args)):
                self.args = map_tensors(torch.clone, self.args)  # a failed attempt would overwrite the input
            try:
                return run_solver(self.invocation, self.call.op_path, self.args, self.kwargs, self.on_its_device)
            except SolverFailed as failure:
                reason = messages.solver_failed(str(failure))
            return self.take(reason, functools.partial(on_cpu, self.op, *self.args))

    def invocation(self) -> Invocation:
        return Invocation(self.call.op_path, self.rule.argument_names, self.args, self.kwargs)

    def untouched(self) -> Any:
        return self.call(*self.args, **self.kwargs)

    def measure(self, args: Args) -> Sizes:
        sizes = self.rule.sizes(*args, **self.options)
        sizes.args, sizes.options = args, self.options
        return sizes

    def first_exceeded(self, sizes: Sizes, tried: Sequence[Fallback] = ()) -> KnownBug | None:
        rows = (row for row in self.rows if row.fallback not in tried)
        return next((row for row in rows if row.is_exceeded(sizes)), None)

    def plan(self) -> tuple[Sizes, KnownBug, Fallback | None] | None:
        sizes = self.measure(self.args)
        bug = self.first_exceeded(sizes) if sizes.is_valid() else None
        return (sizes, bug, self.fallback_for(sizes, bug)) if bug else None

    def fits(self, *piece: Any) -> bool:
        sizes = self.measure(piece)
        return not any(row.is_exceeded(sizes, by_a_piece=True) for row in self.rows if row.fallback is Fallback.SPLIT)

    def most_reach(self) -> float:
        """How far into memory a piece may extend."""
        return min([INT32, *(row.at for row in self.rows if row.measure.endswith("elements"))])

    def fallback_for(self, sizes: Sizes, bug: KnownBug) -> Fallback | None:
        fallback: Fallback | None = bug.fallback
        if fallback in sizes.out_of_reach:
            return None
        if fallback is Fallback.SPLIT and not fallbacks.can_split(sizes, self.fits):
            fallback = Fallback.CPU if fallbacks.fits_the_host(sizes) else None
        return None if fallback is Fallback.CPU and device.is_capturing() else fallback  # a graph cannot hold that trip

    def on_its_device(self) -> Any:
        plan = internal_errors.attempt(self.plan, f"planning a fallback for {self.rule.name}")
        if plan is None:
            return self.untouched()
        sizes, bug, fallback = plan
        if bug.shows_in_result and (self.call.on_cpu or (self.policy.wait and not device.is_capturing())):
            result = self.untouched()
            if not internal_errors.attempt(lambda: self.went_wrong(sizes, result), f"checking {self.rule.name}"):
                return result
            del result  # and its graph
        elif bug.shows_in_result:
            if sizes.is_likely_wrong:
                warn_of_escape(self.policy, bug, self.invocation())
            return self.untouched()
        reason = _reason_for(bug, fallback)
        reason.facts[:0] = internal_errors.attempt(sizes.facts) or ()
        if bug.fails_with:
            try:
                return self.untouched()
            except RuntimeError as error:
                if not re.search(bug.fails_with, str(error)) or device.is_capturing():
                    raise
                reason.facts.append(("error", first_line(error)))
        elif not (bug.shows_in_result or bug.is_certain) and (self.policy.strict or fallback is None):
            if fallback is None:
                messages.warn_of_risk(self.policy, self.rule.name, self.invocation(), reason)
            return self.untouched()
        if fallback is None:
            self.refuse(reason)
        return self.take(reason, lambda: self.apply(fallback, sizes, ()))

    def went_wrong(self, sizes: Sizes, result: Any) -> bool:
        if not self.call.on_cpu:
            self.policy.count_wait(self.rule.name, str(stack.site()))
        try:
            with policy.own_work(), internals.modes.unobserved(), torch.no_grad(), device.waits_allowed():
                return sizes.went_wrong(result, self.op)
        except RuntimeError as error:
            if not device.is_out_of_memory(error):
                raise
        self.policy.tell_unchecked(f"results of {self.rule.name} for whose check there was no memory")
        return False

    def apply(self, fallback: Fallback | None, sizes: Sizes, tried: Sequence[Fallback]) -> Any:
        def again(*args: Any) -> Any:
            """A piece, or a contiguous copy, may still meet another bug."""
            inner, done = self.measure(args), (*tried, fallback or Fallback.SPLIT)
            bug = self.first_exceeded(inner, done) if args and self.rows[1:] else None
            return self.apply(self.fallback_for(inner, bug), inner, done) if bug else self.op(*args)

        if fallback is Fallback.SPLIT:
            return fallbacks.in_pieces(sizes, self.op if sizes.split else again, self.fits, self.most_reach())
        if fallback is Fallback.CONTIGUOUS:
            return fallbacks.contiguous(sizes, again)
        if fallback is Fallback.LONG_INDICES:
            return fallbacks.with_long_indices(sizes, self.op)
        if fallback is Fallback.NO_CUDNN:
            return fallbacks.without_cudnn(sizes, self.op)
        if fallback is Fallback.OTHER_ATTENTION:
            return fallbacks.without_cudnn_attention(sizes, again)
        if fallback is Fallback.TRAINED_QUERY:
            return again(sizes.input.detach().requires_grad_(), *sizes.args[1:])
        if fallback in (Fallback.CPU, None):
            return on_cpu(self.op, *sizes.args)
        return sizes.rearranged(again)

    def refuse(self, reason: messages.FallbackReason) -> None:
        self.policy.count_error(self.rule.name)
        tracebacks.prepare_to_raise()
        with policy.own_work():
            raise messages.unsafe_call(self.invocation(), reason, identity_matrices=self.rule.recovers)

    def take(self, reason: messages.FallbackReason, fallback: Callable[[], Any]) -> Any:
        if self.policy.strict:
            self.refuse(reason)
        messages.announce(self.policy, self.rule.name, self.invocation(), reason)
        result = fallback()
        if not self.outs:
            return result
        for out, value in zip(self.outs, tensors_in(result)):
            if out.shape != value.shape:
                out.resize_(value.shape)
            out.copy_(value)
        return type(result)(self.outs) if isinstance(result, tuple) else self.outs[0]


def warn_of_escape(active: policy.Policy, bug: KnownBug, invocation: Invocation) -> None:
    """For a call that will reach its kernel past the hook, or whose result may not be read."""
    reason = _reason_for(bug, None)
    if bug.shows_in_result:
        reason = reason._replace(what=f"{bug.symptom.value} unless most of its targets are ignored")
    else:
        reason = reason._replace(
            way_out="To have it rerouted, make the call outside torch.func, or under torch.compiler.disable"
        )
    messages.warn_of_risk(active, bug.rule, invocation, reason)


def _reason_for(bug: KnownBug, fallback: Fallback | None) -> messages.FallbackReason:
    ways = [_WAYS_OUT[bug.fallback]]
    if bug.backward and not bug.on_cpu:
        ways.append("use torch.no_grad() if it needs no gradient")
    if bug.fixed != NEVER:
        ways.append(f"upgrade to torch {dotted(bug.fixed)} or later")
    facts = [("bug", f"{bug.call}: {bug.condition}"), ("report", bug.link)]
    where = f"on torch {torch.__version__}" if bug.is_certain else "as far as is known"
    how = "at this size" if bug.at > 1 and not bug.shows_in_result else "for this input"
    return messages.FallbackReason(
        f"{how}, {where}, {bug.symptom.value}", facts, fallback and fallback.value, ", ".join(ways)
    )


_UNFUSE = (
    'Make the optimizer without fused=True, and after loading a checkpoint set "fused" to False in its param_groups'
)
_WAYS_OUT = {
    Fallback.SPLIT: "Split the call into smaller ones",
    Fallback.CONTIGUOUS: "Call .contiguous() on the input",
    Fallback.FLATTEN: "Flatten the normalized dimensions and pass a weight that requires a gradient",
    Fallback.COPY_KEYS: "Call .contiguous() on the keys",
    Fallback.PAD: "Pad the rows to an even width with -inf",
    Fallback.CHANNELS_LAST: "Convert the input to torch.channels_last_3d",
    Fallback.LONG_INDICES: "Pass int64 ids",
    Fallback.NO_CUDNN: "Cut the sequence into shorter ones",
    Fallback.OTHER_ATTENTION: "Call torch.backends.cuda.enable_cudnn_sdp(False)",
    Fallback.TRAINED_QUERY: "Let the query require a gradient",
    Fallback.GRADIENT_LIKE_INPUT: (
        "Call .contiguous() on the norm's input, and .register_hook(torch.Tensor.contiguous) on its output"
    ),
    Fallback.FLOAT32_SUM: "Call .float() on the logits and on any class weights",
    Fallback.CONTIGUOUS_UPDATE: _UNFUSE,
    Fallback.FLOAT32_UPDATE: _UNFUSE,
    Fallback.SVD: 'Pass driver="gelsd"',
    Fallback.CPU: "Move the input to the CPU",
}


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    def start(tensor: torch.Tensor) -> int:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()

    return a.numel() > 0 and start(a) == start(b)
