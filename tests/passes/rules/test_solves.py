"""Small linear systems."""

import pytest
import torch
from support import assert_accurate, assert_same_bits, compiled, mixed

from bi_compile import UncoveredOpError, set_batch_invariant_mode

solve = set_batch_invariant_mode()(torch.linalg.solve)


@pytest.mark.parametrize("a, b", [((1, 1), (1,)), ((3, 3), (3,)), ((5, 4, 4), (5, 4)), ((5, 8, 8), (2, 1, 8, 3))])
def test_a_system_that_needs_pivots_is_solved(a, b):
    a, b = mixed(*a), mixed(*b)
    a += 8 * torch.eye(a.shape[-1], device=a.device).roll(1, 0)
    a[..., 1:, 1:].diagonal(0, -2, -1).zero_()
    assert_accurate(solve(a, b), torch.linalg.solve, a, b)


def test_a_system_has_the_same_bits_alone_and_compiled():
    a, b = mixed(17, 3, 3), mixed(17, 3, 2)
    assert_same_bits(torch.stack([*map(solve, a, b)]), solve(a, b))
    assert_same_bits(compiled(lambda a, b: torch.linalg.solve(a, b))(a, b), solve(a, b))


def test_a_singular_and_a_large_system_are_refused():
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        solve(mixed(1, 3).expand(3, 3), mixed(3))
    with pytest.raises(UncoveredOpError, match="solve"):
        solve(mixed(9, 9), mixed(9))
