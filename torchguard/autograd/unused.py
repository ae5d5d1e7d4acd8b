"""DDP has "expected to have finished reduction", and gives the numbers of the parameters that got no gradient."""

from __future__ import annotations

import re

from torch.nn.parallel import DistributedDataParallel

from ..introspect.failed_call import FailedCall
from ..introspect.model_tree import ModelTree
from ..introspect.objects import is_a
from ..messages.text import compose, listing
from ..runtime import internals
from ..state.internal_errors import unless_it_fails

_MOST_NAMES = 12


def about(text: str, call: FailedCall) -> str | None:
    listed = re.search(r"did not receive grad for rank \d+:([ \d]+)", text)
    ddp = next((module for module in call.modules if is_a(module, DistributedDataParallel)), None)
    reduced = unless_it_fails(lambda: internals.training.reduced_parameters(ddp))  # which takes memory
    numbers = [int(number) for number in listed[1].split()] if listed else []
    if ddp is None or isinstance(reduced, Exception) or not numbers or max(numbers) >= len(reduced):
        return None
    names = ModelTree([ddp]).names_of_weights()
    unused = [reduced[number] for number in numbers]
    shown = [names.get(id(own), "one that the model no longer has") for own in unused[:_MOST_NAMES]]
    if not any(own.requires_grad for own in unused):
        advice = "They were frozen after DDP was made. Freeze them before, or make DDP anew afterwards."
    else:
        advice = (
            "If they are to be trained, make the loss depend on them. If they are never used, remove or freeze them "
            "before you make DDP. If only some steps use them, pass find_unused_parameters=True."
        )
    return compose("these parameters got no gradient in the last step:", listing(shown, total=len(unused)), advice)
