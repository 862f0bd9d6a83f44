"""The quick set. `make fuzz` runs thousands."""

import pytest
from fuzz_graphs import check_bytes, draw_legal


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_random_graphs_in_random_forms_compile_to_exact_bytes(first):
    for seed in range(first, first + 50):
        check_bytes(*draw_legal(seed))
