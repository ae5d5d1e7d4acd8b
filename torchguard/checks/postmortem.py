"""Explaining from the records why a context was lost, or that a kernel ran on bad data and did not notice."""

from __future__ import annotations

import time
from typing import Iterable

import torch

from ..errors import KernelError
from ..messages import kernel_errors, notes
from ..messages.finding import Finding
from ..runtime import device, internals
from ..runtime.excepthooks import excepthooks
from ..state import policy
from ..state.internal_errors import attempt, unless_it_fails
from ..state.log import logger
from . import records
from .recorder import recorder

_SECONDS_TO_FINISH_AT_EXIT = 5  # polled, because a stuck collective must not keep the process from ending


class Postmortem:
    """It keeps each explanation until someone is known to have seen it: the program may swallow any error."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.is_armed = False
        self._of_lost_context: str | None = None
        self._of_silent_pass: str | None = None  # the first
        self._shown: set[str] = set()
        self._samples: dict[str, notes.SampleInfo | None] = {}  # by explanation

    def arm(self) -> None:
        """Called before each record that nothing waits for. It stays armed, since a CUDA graph goes on recording."""
        if not self.is_armed:
            self.is_armed = True
            from ..messages import invalid_input  # noqa: F401  an abort is no time to import

            excepthooks.listen_to_the_end()

    def explain_error(self, error: BaseException) -> str | None:
        """None if nothing was recorded, or the context has survived, so that no assert has failed."""
        raw = next(filter(kernel_errors.is_raw, notes.chain_of(error)), None) if self.is_armed else None
        if raw is None:
            return None
        with policy.own_work(), internals.modes.unobserved():
            if not any(device.is_dead(torch.device("cuda", index)) for index in recorder.devices()):
                return None
            self._blame_a_record()
        self._of_lost_context = self._of_lost_context or _logged(kernel_errors.all_records_valid(raw))
        notes.attach(error, self._samples.get(self._of_lost_context))
        return self._of_lost_context

    def kernel_error(self, error: BaseException) -> KernelError | None:
        """The error to raise in place of a raw one, if the records explain it."""
        text = attempt(lambda: self.explain_error(error)) if kernel_errors.is_raw(error) else None
        return self._error(text) if text else None

    def earlier_error(self, op: str, error: BaseException, gpu: torch.device = device.CURRENT) -> KernelError:
        """For an error that the guard met before or during `op`."""
        return self.kernel_error(error) or kernel_errors.earlier_error(op, error, device.is_dead(gpu))

    def silent_pass(self, finding: Finding) -> KernelError:
        text = _logged(kernel_errors.bad_record(finding, dead=False))
        if self._of_silent_pass is None:
            self._of_silent_pass, self._samples[text] = text, finding.sample_info
        error = KernelError(text)
        notes.attach(error, finding.sample_info)
        return error

    def known_failure(self) -> KernelError | None:
        """The one that lost the context, or else a silent pass of which the program has not been told."""
        unshown = None if self._of_silent_pass in self._shown else self._of_silent_pass
        text = self._of_lost_context or unshown
        return None if text is None else self._error(text)

    def examine_at_abort(self) -> None:
        """On the aborting thread, where a CUDA call could hang. A bad record that has arrived is proof enough."""
        self._blame_a_record()

    def examine_at_exit(self) -> None:
        if device.is_capturing():
            return
        failure = unless_it_fails(_let_the_devices_finish)
        if failure is not None:
            self.explain_error(failure)
        elif finding := records.first_narrowed(recorder.slots()):
            self.silent_pass(finding)

    def mark_as_shown(self, printed: Iterable[str]) -> None:
        self._shown.update(text for said in printed for text in self._explanations() if text in said)

    def take_unshown(self) -> list[str]:
        unshown = [text for text in self._explanations() if text not in self._shown]
        self._shown.update(unshown)
        return unshown

    def _error(self, text: str) -> KernelError:
        error = KernelError(text)
        notes.attach(error, self._samples.get(text))
        return error

    def _explanations(self) -> list[str]:
        return [text for text in (self._of_silent_pass, self._of_lost_context) if text]

    def _blame_a_record(self) -> None:
        """The oldest bad record is the culprit: a later one may hold what the culprit's kernel left unwritten."""
        if self._of_lost_context is None:
            finding = next(filter(None, map(records.finding_in, recorder.slots())), None)
            if finding is not None:
                text = _logged(kernel_errors.bad_record(finding, dead=True))
                self._of_lost_context, self._samples[text] = text, finding.sample_info


def _logged(text: str) -> str:
    logger.info("%s", text)
    return text


def _let_the_devices_finish() -> None:
    deadline = time.monotonic() + _SECONDS_TO_FINISH_AT_EXIT
    for index in recorder.devices():
        while not torch.cuda.current_stream(index).query() and time.monotonic() < deadline:
            time.sleep(0.001)


postmortem = Postmortem()
