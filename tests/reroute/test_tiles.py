"""The tile planner."""

from math import prod as product

import torch
from hypothesis import given
from hypothesis import strategies as st

from torchguard.reroute.split import plan, tiles
from torchguard.runtime.tensors import broadcast

from ..support import seeded


@seeded
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 300), st.integers(1, 9))
def test_every_output_is_covered_once_by_tiles_inside_the_limits(sizes, most_elements, longest_side):
    def fits(tile):
        return product(tile) <= most_elements and max(tile) <= longest_side

    visits = torch.zeros(sizes)
    pieces = list(tiles(sizes, plan(sizes, fits)))
    for piece in pieces:
        assert fits(visits[piece].shape) and visits[piece].numel()
        visits[piece] += 1
    assert (visits == 1).all()
    assert (len(pieces) == 1) == fits(sizes)


@seeded
@given(st.lists(st.integers(1, 2**40), min_size=1, max_size=4), st.integers(1, 2**33))
def test_tiles_of_huge_boxes_are_not_needlessly_small(sizes, most):
    tile = plan(sizes, lambda tile: product(tile) <= most)
    assert min(most, product(sizes)) <= 4 * product(tile) <= 4 * most


def test_a_limit_on_an_inner_dimension_leaves_the_outer_ones_whole():
    assert plan((1000, 65536), lambda tile: tile[1] <= 65535) == (1000, 32768)


def test_when_nothing_fits_the_tile_is_one_element():
    assert plan((3, 4), lambda tile: False) == (1, 1)


def test_broadcast():
    assert broadcast((3, 1), (4,), ()) == (3, 4)
    assert broadcast((0,), (1,)) == (0,)
    assert broadcast((3,), (4,)) is None
