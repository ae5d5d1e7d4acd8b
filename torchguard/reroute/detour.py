"""One call that is near a limit: it takes a remedy, is refused, or runs as it is. Imported at the first of them."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Sequence

import torch

from ..explain import rerouting as explain
from ..explain import tracebacks
from ..explain.invocation import Invocation
from ..explain.text import first_line
from ..runtime import device
from ..runtime.calls import Args, Call, Options
from ..runtime.releases import dotted
from ..runtime.tensors import holds_tensors, map_tensors, tensors_in
from ..state import faults, policy
from . import remedies
from .cpu import on_cpu
from .limit_rule import LimitRule
from .limits import INT32, NEVER, Limit, Remedy
from .recovery import SolverFailed, run_solver
from .sizes import Sizes


class Detour:
    def __init__(
        self, rule: LimitRule, rows: Sequence[Limit], call: Call, active: policy.Policy, args: Args, kwargs: Options
    ) -> None:
        self.rule, self.rows, self.call, self.policy, self.args, self.kwargs = rule, rows, call, active, args, kwargs
        fills_out = call.writes and not getattr(rule.sizes, "writes_out_itself", False)
        self.outs = list(tensors_in(list(kwargs.values()))) if fills_out else []
        self.options = {key: value for key, value in kwargs.items() if not (self.outs and holds_tensors(value))}
        self.op = functools.partial(call if call.writes and not fills_out else call.functional or call, **self.options)

    def serve(self) -> Any:
        if not self.rule.recovers:
            return self.on_gpu()
        with policy.own_work():
            if any(_share_memory(out, tensor) for out in self.outs for tensor in tensors_in(self.args)):
                self.args = map_tensors(torch.clone, self.args)  # a failed attempt would overwrite the input
            try:
                return run_solver(self.invocation, self.call.op_path, self.args, self.kwargs, self.on_gpu)
            except SolverFailed as failure:
                trouble = explain.solver_failed(str(failure))
            return self.take(trouble, functools.partial(on_cpu, self.op, *self.args))

    def invocation(self) -> Invocation:
        return Invocation(self.call.op_path, self.rule.argument_names, self.args, self.kwargs)

    def untouched(self) -> Any:
        return self.call(*self.args, **self.kwargs)

    def measure(self, args: Args) -> Sizes:
        sizes = self.rule.sizes(*args, **self.options)
        sizes.args, sizes.options = args, self.options
        return sizes

    def first_exceeded(self, sizes: Sizes, tried: Sequence[Remedy] = ()) -> Limit | None:
        rows = (row for row in self.rows if row.remedy not in tried)
        return next((row for row in rows if row.is_exceeded(sizes)), None)

    def plan(self) -> tuple[Sizes, Limit, Remedy | None] | None:
        sizes = self.measure(self.args)
        limit = self.first_exceeded(sizes) if sizes.is_valid() else None
        return (sizes, limit, self.remedy_for(sizes, limit)) if limit else None

    def fits(self, *piece: Any) -> bool:
        sizes = self.measure(piece)
        return not any(row.is_exceeded(sizes, by_a_piece=True) for row in self.rows if row.remedy is Remedy.SPLIT)

    def most_reach(self) -> float:
        """How far into memory a piece may extend."""
        return min([INT32, *(row.at for row in self.rows if row.measure.endswith("elements"))])

    def remedy_for(self, sizes: Sizes, limit: Limit) -> Remedy | None:
        remedy: Remedy | None = limit.remedy
        if remedy is Remedy.SPLIT and not remedies.can_split(sizes, self.fits):
            remedy = Remedy.CPU if remedies.fits_the_host(sizes) else None
        return None if remedy is Remedy.CPU and device.is_capturing() else remedy  # a graph cannot hold that trip

    def on_gpu(self) -> Any:
        plan = faults.attempt(self.plan, f"planning a fallback for {self.rule.name}")
        if plan is None:
            return self.untouched()
        sizes, limit, remedy = plan
        trouble = _trouble(limit, remedy)
        if limit.fails_with:
            try:
                return self.untouched()
            except RuntimeError as error:
                if not re.search(limit.fails_with, str(error)) or device.is_capturing():
                    raise
                trouble.facts.append(("error", first_line(error)))
        elif not limit.is_certain and (self.policy.strict or remedy is None):
            if remedy is None:
                explain.warn_of_risk(self.policy, self.rule.name, self.invocation(), trouble)
            return self.untouched()
        if remedy is None:
            self.refuse(trouble)
        return self.take(trouble, lambda: self.apply(remedy, sizes, ()))

    def apply(self, remedy: Remedy | None, sizes: Sizes, tried: Sequence[Remedy]) -> Any:
        def again(*args: Any) -> Any:
            """A piece, or a contiguous copy, may still be past another limit."""
            inner, done = self.measure(args), (*tried, remedy or Remedy.SPLIT)
            limit = self.first_exceeded(inner, done) if args and self.rows[1:] else None
            return self.apply(self.remedy_for(inner, limit), inner, done) if limit else self.op(*args)

        if remedy is Remedy.SPLIT:
            return remedies.in_pieces(sizes, self.op if sizes.split else again, self.fits, self.most_reach())
        if remedy is Remedy.CONTIGUOUS:
            return remedies.contiguous(sizes, again)
        if remedy in (Remedy.FLATTEN, Remedy.COPY_KEYS, Remedy.PAD, Remedy.CHANNELS_LAST):
            return sizes.rearranged(again)
        if remedy is Remedy.LONG_INDICES:
            return remedies.with_long_indices(sizes, self.op)
        if remedy is Remedy.NO_CUDNN:
            return remedies.without_cudnn(sizes, self.op)
        return on_cpu(self.op, *sizes.args)

    def refuse(self, trouble: explain.Trouble) -> None:
        self.policy.count_error(self.rule.name)
        tracebacks.prepare_to_raise()
        with policy.own_work():
            raise explain.unsafe_call(self.invocation(), trouble, identity_matrices=self.rule.recovers)

    def take(self, trouble: explain.Trouble, fallback: Callable[[], Any]) -> Any:
        if self.policy.strict:
            self.refuse(trouble)
        explain.announce(self.policy, self.rule.name, self.invocation(), trouble)
        result = fallback()
        if not self.outs:
            return result
        for out, value in zip(self.outs, tensors_in(result)):
            if out.shape != value.shape:
                out.resize_(value.shape)
            out.copy_(value)
        return type(result)(self.outs) if isinstance(result, tuple) else self.outs[0]


def warn_of_escape(active: policy.Policy, limit: Limit, invocation: Invocation) -> None:
    """For a call that will reach its kernel past the hook."""
    way_out = "To have it rerouted, make the call outside torch.func, or under torch.compiler.disable"
    explain.warn_of_risk(active, limit.rule, invocation, _trouble(limit, None)._replace(way_out=way_out))


def _trouble(limit: Limit, remedy: Remedy | None) -> explain.Trouble:
    ways = [_WAYS_OUT[limit.remedy]]
    if limit.backward:
        ways.append("use torch.no_grad() if it needs no gradient")
    if limit.fixed != NEVER:
        ways.append(f"upgrade to torch {dotted(limit.fixed)} or later")
    facts = [("limit", f"{limit.call}: {limit.condition}"), ("report", limit.link)]
    where = f"on torch {torch.__version__}" if limit.is_certain else "as far as is known"
    how = "at this size" if limit.at > 1 else "for this input"
    return explain.Trouble(f"{how}, {where}, {limit.outcome.value}", facts, remedy and remedy.value, ", ".join(ways))


_WAYS_OUT = {
    Remedy.SPLIT: "Split the call into smaller ones",
    Remedy.CONTIGUOUS: "Call .contiguous() on the input",
    Remedy.FLATTEN: "Flatten the normalized dimensions and pass a weight that requires a gradient",
    Remedy.COPY_KEYS: "Call .contiguous() on the keys",
    Remedy.PAD: "Pad the rows to an even width with -inf",
    Remedy.CHANNELS_LAST: "Convert the input to torch.channels_last_3d",
    Remedy.LONG_INDICES: "Pass int64 ids",
    Remedy.NO_CUDNN: "Cut the sequence into shorter ones",
    Remedy.CPU: "Move the input to the CPU",
}


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    def start(tensor: torch.Tensor) -> int:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()

    return a.numel() > 0 and start(a) == start(b)
