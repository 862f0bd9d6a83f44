"""A few trials of the fuzzers over data and over options. `make fuzz` runs hundreds."""

import fuzz_data
import fuzz_options
import pytest


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 70])
def test_the_summary_is_not_too_kind_without_a_warning(seed):
    assert not fuzz_data.run_trial(seed).is_too_kind


@pytest.mark.parametrize("seed", [1, 2])
def test_a_mix_of_options_gives_what_was_asked(seed):
    kind, reason = fuzz_options.run_trial(seed)
    assert kind != "FAILED", reason
