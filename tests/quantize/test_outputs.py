"""The slices of an output that are judged apart, and the figures that a meter gives for them."""

import numpy as np
import pytest
import torch
from witness import Fn, samples_for, source_of

from ethosc.metrics import Meter, is_poor
from ethosc.quantize.outputs import slices_of


def level(x):
    return torch.cat([640 * x[..., :2].abs() + 100, x[..., 2:].sigmoid()], -1)


LAYOUTS = {
    "nested": lambda y: y,
    "transposed": lambda y: y.transpose(1, 2),
    "flat": lambda y: y.flatten(),
    "sliced and flipped": lambda y: y[:, 1:].flip(2),
    "padded": lambda y: torch.nn.functional.pad(y, (1, 1)),
    "stacked": lambda y: torch.stack([y, y], 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_part_holds_values_of_one_size_however_they_are_moved(layout):
    model = Fn(lambda a, b: LAYOUTS[layout](torch.cat([level(a), level(b)], 1)))
    (sample,) = samples_for((1, 3, 7), (1, 5, 7), count=1)
    slices, values = slices_of(source_of(model, sample).model.outputs[0]), model(*sample).numpy()
    assert (sum(slices.parts.values()) == (values != 0)).all()
    for name, mask in slices.parts.items():
        assert ((values[mask] < 1) == (name in slices.probabilities)).all()


def measured(values, step, **options):
    meter = Meter("y", **options)
    for x in values:
        meter.add(x, np.rint(x / step) * step)
    return meter.result()


def test_a_faint_slice_is_found_from_the_values_where_no_join_shows_it():
    values = np.random.default_rng(0).normal(size=(8, 1, 30, 25))
    assert not measured(values, 0.03).parts
    values[..., :4] *= 300
    error = measured(values, 8.0)
    (faint,) = error.parts
    assert "21 faint positions along axis 2" in faint.name
    assert faint.sqnr_db < 1
    assert error.sqnr_db > 35


@pytest.mark.parametrize(
    ("sizes", "count"), [([640] * 24 + [1], 1), ([100] * 8 + [10] * 8 + [1] * 9, 9)]
)
def test_one_faint_column_is_found_and_so_is_the_least_of_three_groups(sizes, count):
    values = np.random.default_rng(0).random((8, 1, 30, 25)) * sizes
    (faint,) = measured(values, max(sizes) / 255).parts
    assert f"{count} faint position" in faint.name
    assert faint.sqnr_db < 15


def test_a_nearly_dead_channel_is_no_slice():
    values = np.random.default_rng(0).normal(size=(8, 1, 30, 25)) * ([640] * 24 + [1])
    assert not measured(values.clip(0), 8.0).parts


def test_small_positive_logits_are_judged_beside_large_negative_ones():
    values = np.random.default_rng(0).normal(size=(8, 400))
    error = measured(np.where(values < 0, 900 * values, values), 12.0)
    assert error.sqnr_db > 40
    assert error.positive_db < 1
    assert is_poor([error])


def test_a_probability_near_zero_is_dormant_and_not_poor():
    values = np.random.default_rng(0).random((8, 3)) / 1000
    assert is_poor([measured(values, 1 / 255)])
    error = measured(values, 1 / 255, probabilities={""})
    assert error.is_dormant
    assert not is_poor([error])
