"""Notes on four errors of autograd and DDP. Nothing else here is imported until one is raised."""

from __future__ import annotations

import importlib

from ..features import Feature
from ..messages import notes
from ..runtime.installed import HAS_DISPATCHER_HOOKS

FREED = "Trying to backward through the graph a second time"

_EXPLAINERS = {  # by a part of torch's text: a module with a function `about`
    "has been modified by an inplace operation": "modified",
    FREED: "freed",
    "does not require grad and does not have a grad_fn": "no_graph",
    "Parameter indices which did not receive grad": "unused",
}


class AutogradErrors(Feature):
    reads_live_state = True

    def explain_error(self, error: BaseException) -> str | None:
        for failure in notes.causes_of(error):
            text = str(failure) if type(failure) is RuntimeError and failure.__traceback__ else ""
            for name in (name for words, name in _EXPLAINERS.items() if words in text):
                from ..introspect import failed_call

                about = importlib.import_module(f".{name}", __name__).about
                with failed_call.examining(failure, error) as call:
                    return about(text, call) if call.is_raised_by_torch else None
        return None


feature = AutogradErrors() if HAS_DISPATCHER_HOOKS else Feature()
