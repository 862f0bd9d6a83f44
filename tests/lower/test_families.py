"""A seeded property test over the parameters of each family of ops, through every witness."""

import pytest
from fuzz_models import outcome
from random_models import FAMILIES, draw_case


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", FAMILIES)
def test_one_op_with_random_parameters(family, seed):
    case = draw_case(1000 * seed + len(family), [family], length=1)
    assert outcome(case)[0] in ("delegated", "nothing to compute"), case
