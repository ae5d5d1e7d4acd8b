"""From a violated condition to the error that is raised. It is imported at the first one, as are the messages."""

from __future__ import annotations

import functools

from ..errors import InvalidInputError
from ..messages import tracebacks
from ..messages.invalid_input import invalid_input
from ..messages.reproducer import bad_data_script
from ..runtime import call_sites, device, internals
from ..state import internal_errors
from ..state.log import logger
from ..state.policy import Policy
from . import findings
from .findings import value_stats
from .guarded_call import Check
from .ring import Slot, withdraw


def refuse_the_first(policy: Policy, found: list[Check], cpu_error: Exception | None, slots: list[Slot]) -> None:
    for check in found:
        refusal = _refusal(check, cpu_error)
        if refusal is not None:
            withdraw(slots)
            policy.count_error(check.call.rule.name)
            logger.info("%s", str(refusal))
            tracebacks.prepare_to_raise()
            try:
                raise refusal from None
            finally:
                del refusal  # a cycle through this frame would keep the batch alive after the handler ends


def _refusal(check: Check, cpu_error: Exception | None) -> InvalidInputError | None:
    """None if a full count finds the condition met."""
    call, condition = check
    with device.waits_allowed(), internals.modes.no_torch_function():
        stats = internal_errors.attempt(lambda: value_stats(condition))
        if stats is not None and not stats.count:
            return None
        finding = findings.of_live_call(check, stats, call_sites.capture_whole(call.traced))
        is_index_error = isinstance(cpu_error, IndexError) if cpu_error else condition.index_error
        if callable(is_index_error):
            is_index_error = bool(
                internal_errors.attempt(functools.partial(is_index_error, int(stats.value) if stats else -1))
            )
        error = invalid_input(finding, is_index_error)
        if stats is not None:
            invocation = condition.shown_by or call.invocation()
            error._script = internal_errors.attempt(
                lambda: bad_data_script(invocation, condition.kind, condition.culprit, finding.stats or stats)
            )
        return error
