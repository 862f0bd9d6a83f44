"""A few trials of the fuzzer over data. `make fuzz ONLY=data` runs 500."""

import pytest
from fuzz_data import KINDS, run_trial


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_the_summary_is_not_too_kind_without_a_warning(seed):
    assert not run_trial(seed).is_too_kind
