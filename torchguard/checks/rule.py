"""Turns a function that lists an op's conditions into a rule that enforces them."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ..runtime import device, internals, stack
from ..runtime.calls import Args, Call, Handler, Options, Rule, policy_for_gpu_call
from ..state import policy
from ..state.faults import is_interruption
from ..state.policy import PAUSE, blocks
from . import postmortem
from .conditions import Condition
from .enforcing import enforce
from .recorder import withdraw
from .request import Request

Conditions = Callable[..., Iterable[Condition]]


def value_rule(name: str, ops: str, reads: str, **options: Any) -> Callable[[Conditions], ValueRule]:
    """Declare a rule on values. The function takes the op's arguments, and yields nothing if torch would reject their
    rank, shape or dtype. `reads` names those whose values it reads; in compiled code the others arrive as outlines.
    """
    return lambda conditions: ValueRule(name, ops, conditions, reads, **options)


class ValueRule(Rule):
    """Its options:

    cpu_checks: the CPU kernel safely rejects every bad value. Unless it writes to an argument, that kernel then is
        the check, and the conditions only explain its error.
    keeps_its_wait: the GPU kernel has no assert for some bad value, so a record of it would never be read.
    reshaped: the op gets a reshaped view of what the user passed.
    calls: rules whose ops this op calls. Where it is skipped, its hook keeps them from checking in its place.
    takes_sparse: it also concerns sparse COO tensors.
    waits_for_import: the library whose ops these are.
    """

    checks_values = True

    def __init__(
        self,
        name: str,
        ops: str,
        conditions: Conditions,
        reads: str,
        *,
        cpu_checks: bool = False,
        keeps_its_wait: bool = False,
        reshaped: bool = False,
        above_autograd: bool = False,
        takes_sparse: bool = False,
        calls: str = "",
        waits_for_import: str = "",
    ) -> None:
        super().__init__(name, ops, conditions)
        self.reads, self.calls = reads.split(), frozenset(calls.split())
        self.cpu_checks, self.keeps_its_wait, self.reshaped = cpu_checks, keeps_its_wait, reshaped
        self.above_autograd, self.takes_sparse = above_autograd, takes_sparse
        self.waits_for_import = tuple(waits_for_import.split())

    def enforce_on(self, source: str, args: Args, kwargs: Options | None = None) -> None:
        """For a call that does not come through the rule's own hook."""
        active = policy_for_gpu_call()
        if active is not None and self.name not in active.skip:
            active.count_check(self.name)
            with policy.own_work():
                enforce(active, [Request(self, source, args, kwargs or {})])

    def bind(self, call: Call) -> Handler:
        is_the_check = self.cpu_checks and call.on_cpu and not call.writes
        return self._kernel_first(call) if is_the_check else self._check_first(call)

    def _check_first(self, call: Call) -> Handler:
        name, source, running_node, new = self.name, call.source, internals.autograd.running_node, tuple.__new__

        def handle(args: Args, kwargs: Options) -> Any:
            outer = blocks.get()
            active = outer[-1].policy if outer else policy.default
            if outer is not PAUSE and running_node():
                # The indices of torch's own formulas were checked in the forward pass, or made by torch.
                active = policy_for_gpu_call()
                is_exempt = active is not None and stack.is_backward_formula()
            else:
                is_exempt = False
            if active is None:
                return call(*args, **kwargs)
            records = None
            try:
                blocks.set(PAUSE)
                if not is_exempt and name not in active.skip:
                    active.count_check(name)
                    records = enforce(active, (new(Request, (self, source, args, kwargs, None, None)),))
                return call(*args, **kwargs)
            except Exception as error:
                if records and not is_interruption(error):
                    if device.is_kernel_failure(error) and (explained := postmortem.kernel_error(error)):
                        raise explained from error
                    withdraw(records)
                raise
            finally:
                blocks.set(outer)

        return handle

    def _kernel_first(self, call: Call) -> Handler:
        name = self.name

        def handle(args: Args, kwargs: Options) -> Any:
            outer = blocks.get()
            active = outer[-1].policy if outer else policy.default
            if active is None:
                return call(*args, **kwargs)
            try:
                blocks.set(PAUSE)
                if name not in active.skip:
                    active.count_check(name)
                return call(*args, **kwargs)
            except (IndexError, RuntimeError, UnicodeDecodeError) as error:
                if name not in active.skip and not is_interruption(error):
                    # The last is torch printing a uint8 label into its message as a character.
                    requests = [Request(self, call.source, args, kwargs)]
                    enforce(active, requests, None if isinstance(error, UnicodeDecodeError) else error)
                raise
            finally:
                blocks.set(outer)

        return handle
