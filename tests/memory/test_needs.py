"""What an optimizer is expected to keep, against what it does keep."""

import pytest
import torch

from torchguard.memory import needs

from ..support import since

WITH_OPTIONS = [
    ("Adam", {"amsgrad": True}),
    ("AdamW", {"amsgrad": True}),
    ("SGD", {"momentum": 0.9}),
    ("RMSprop", {"momentum": 0.9}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
]


@since(2, 4)
@pytest.mark.parametrize("name, options", [*((name, {}) for name in needs._STATES), *WITH_OPTIONS], ids=str)
def test_the_state_is_foreseen_before_the_first_step(name, options):
    weight = torch.nn.Parameter(torch.ones(5, 7))
    optimizer = getattr(torch.optim, name)([weight], lr=0.1, **options)
    foreseen = needs._states_per_parameter(optimizer, optimizer.param_groups[0], gpu=0)
    weight.sum().backward()
    optimizer.step()
    assert foreseen == sum(getattr(state, "shape", ()) == weight.shape for state in optimizer.state[weight].values())
