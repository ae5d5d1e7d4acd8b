"""The rule for grouped matmuls refuses just what the fused kernel asserts."""

import pytest

from ..support import ON_STAND_IN, output_of, since

pytestmark = [pytest.mark.cuda, pytest.mark.slow, since(2, 11)]

EVERY_LAYOUT = """
    import itertools, torch, torchguard
    from tests.drygpu import controls, values

    values.compute()

    def operands(rank):
        row_major = torch.ones([3, 24, 24][-rank:], dtype=torch.bfloat16, device="cuda")
        return row_major, row_major.mT

    offsets = [(8, 16, 24), (8, 16, 21), (5, 13, 24), (8, 13, 24), (0, 0, 24), (8, 0, 24), (-8, 8, 24), (8, 16, 32)]
    for ranks in [(2, 2), (2, 3), (3, 2)]:
        for a, b, ends in itertools.product(*map(operands, ranks), offsets):
            ends = torch.tensor(ends, dtype=torch.int32).cuda()
            torch._grouped_mm(a, b, ends)
            controls.catch_up()
            asserts, is_refused = bool(controls.state.poisoned), False
            controls.heal()
            try:
                with torchguard.guard():
                    torch._grouped_mm(a, b, ends)
            except torchguard.InvalidInputError:
                is_refused = True
            print(f"{asserts},{is_refused}")
"""


@pytest.mark.skipif(not ON_STAND_IN, reason="each assert would end a card's context")
def test_for_every_layout():
    assert set(output_of(EVERY_LAYOUT, DRYGPU_CAPABILITY="90").split()) == {"True,True", "False,False"}
