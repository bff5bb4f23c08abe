import random

import pytest

pytest.importorskip("expecttest")  # which PyTorch's database imports
from operator_database import OPERATORS, is_listed, verdict


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(OPERATORS), 40))
def test_a_slice_of_the_operator_database(name):
    assert verdict(name) != "refused" or is_listed(name)
