"""Quiet values survive a sum of squares, however it is spelled."""

import pytest
import torch
import torch.nn.functional as F
from witness import U55, U85, built, check, check_other_forms, outputs_of, samples_for, sqnr

# Each row is 20 dB below the one before.
LEVELS = torch.logspace(0, -3, 4)[:, None]
BANK = torch.rand(6, 32, generator=torch.Generator().manual_seed(0)).triu()
SPELLINGS = {
    "powers": lambda a, b: (a**2 + b**2).sqrt(),
    "products with an epsilon": lambda a, b: (a * a + 1e-12 + b * b) ** 0.5,
    "hypot": torch.hypot,
    "unlike terms": lambda a, b: (a.square() * 3 + (b / 2).square() + a.roll(1, 1) ** 2).sqrt(),
    "stacked": lambda a, b: torch.stack([a, b], -1).pow(2).sum(-1).sqrt(),
    "halves": lambda a, b: ((y := a**2)[:, :16] + y[:, 16:]).sqrt(),
    "mean": lambda a, b: (a * a).mean(-1).sqrt(),
    "weighted": lambda a, b: (a**2 * BANK[0] + b**2).sum(-1).sqrt(),
    "logarithm": lambda a, b: (a**2 + b**2 + 1e-7).log(),
    "filter bank": lambda a, b: ((a**2 + b**2) @ BANK.T + 1e-9).log10(),
    "convolution": lambda a, b: F.conv1d(a[:, None] ** 2, BANK[:1, None, :9], padding=4).sqrt(),
    "inverse root": lambda a, b: (a**2).sum(-1).rsqrt(),
    "rms norm": lambda a, b: a * (a.pow(2).mean(-1, True) + 1e-12).rsqrt(),
    "unit length": lambda a, b: a / (a * a).sum(-1, True).sqrt(),
}


def fading(count, seed):
    pairs = samples_for((4, 32), (4, 32), count=count, seed=seed)
    return [(a * LEVELS, b * LEVELS) for a, b in pairs]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_row_60_db_down_is_kept(name):
    function, (unseen,) = SPELLINGS[name], fading(1, seed=1)
    result = built(function, fading(4, seed=0), wide=True)
    assert result.report.fully_delegated, result.report.fallbacks
    ((actual,),) = outputs_of(result, U55, [unseen])
    assert sqnr(function(*unseen)[-1], actual[-1]) > 20


@pytest.mark.parametrize("target", [U55, U85])
def test_int8_terms_and_a_sum_that_is_returned_too(target):
    def function(a, b):
        power = a**2 + (b + 1) ** 2 + 0.5
        return power, power.sqrt(), power.sqrt() > 1.5, (power @ BANK.T).log()

    check_other_forms(check(function, (4, 32), (4, 32), target=target), target, 0)
