"""From a violated condition to the error that is raised. It is imported at the first one, as are the messages."""

from __future__ import annotations

import functools

from ..errors import InvalidInputError
from ..explain import tracebacks
from ..explain.invalid_input import invalid_input
from ..explain.reproducer import bad_data_script
from ..runtime import device, internals, origin
from ..state import faults
from ..state.log import logger
from ..state.policy import Policy
from . import findings
from .request import Check
from .ring import Slot, withdraw
from .survey import take_survey


def refuse_the_first(policy: Policy, found: list[Check], cpu_error: Exception | None, slots: list[Slot]) -> None:
    for check in found:
        refusal = _refusal(check, cpu_error)
        if refusal is not None:
            withdraw(slots)
            policy.count_error(check.request.rule.name)
            logger.info("%s", str(refusal))
            tracebacks.prepare_to_raise()
            try:
                raise refusal from None
            finally:
                del refusal  # a cycle through this frame would keep the batch alive after the handler ends


def _refusal(check: Check, cpu_error: Exception | None) -> InvalidInputError | None:
    """None if a full count finds the condition met."""
    request, condition = check
    with device.waits_allowed(), internals.modes.no_torch_function():
        survey = faults.attempt(lambda: take_survey(condition))
        if survey is not None and not survey.count:
            return None
        finding = findings.of_live_call(check, survey, origin.capture_whole(request.traced))
        is_index_error = isinstance(cpu_error, IndexError) if cpu_error else condition.index_error
        if callable(is_index_error):
            is_index_error = bool(
                faults.attempt(functools.partial(is_index_error, int(survey.value) if survey else -1))
            )
        error = invalid_input(finding, is_index_error)
        if survey is not None:
            invocation = condition.shown_by or request.invocation()
            error._script = faults.attempt(
                lambda: bad_data_script(invocation, condition.kind, condition.culprit, survey)
            )
        return error
