"""The quick set. `make fuzz` runs thousands."""

import pytest
from fuzz_models import outcome
from random_models import draw_case


@pytest.mark.parametrize("seed", range(24))
def test_a_random_model_passes_every_witness(seed):
    case = draw_case(seed)
    assert outcome(case) == ("delegated", ""), case
