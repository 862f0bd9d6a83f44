"""Fuzzes data, not models: does the summary tell the truth about fresh data, or else warn?

    make fuzz ONLY=data ARGS="[COUNT [FIRST_SEED]]"

Each trial compiles a small model by default, on data with rare events, drift, nested joins or
offsets. It then runs the .pte in the simulator on fresh data of the same kind. A trial is too kind
if the lowest SQNR that the report gives is more than 3 dB above that of any slice of the output.
The slices are known here from how the model was built, and not from anything that ethosc found.
"""

import copy
import random
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from witness import Fn, sqnr

import ethosc
from ethosc.runtime import LoadedModel

TOLERANCE_DB = 3.0
FRESH = 200


class Trial(NamedTuple):
    model: nn.Module
    calibration: torch.Tensor
    fresh: torch.Tensor
    slices: tuple = (np.s_[...],)
    """Of the outputs for all of the fresh samples, stacked."""


def mlp(choice, outputs):
    activation = choice.choice([nn.ReLU, nn.Tanh, nn.GELU])
    return nn.Sequential(nn.Linear(32, 24), activation(), nn.Linear(24, outputs))


def rare_events(choice):
    share, size = choice.choice([0.02, 0.04, 0.1]), 10 ** choice.uniform(0.3, 2.5)
    is_spike, count = choice.random() < 0.4, choice.choice([64, 128, 256])

    def draw(count):
        x = torch.randn(count, 1, 32)
        for at in choice.sample(range(count), round(share * count)):
            columns = [choice.randrange(32)] if is_spike else slice(None)
            x[at, 0, columns] *= size * choice.uniform(0.5, 1)
        return x

    return Trial(mlp(choice, 20), draw(count), draw(FRESH))


class Tracker(nn.Module):
    def __init__(self, layer, rate, subtracts):
        super().__init__()
        self.layer, self.rate, self.subtracts = layer, rate, subtracts
        self.register_buffer("level", torch.zeros(1, 32))

    def forward(self, x):
        self.level.copy_((1 - self.rate) * self.level + self.rate * x)
        return self.layer(x - self.level if self.subtracts else self.level)


def drift(choice):
    """The fresh stream goes on for longer than calibration did."""
    model = Tracker(nn.Linear(32, 20), 10 ** choice.uniform(-2, -0.5), choice.random() < 0.5)
    offset, count = torch.randn(32) * choice.choice([0.3, 1, 5]), choice.choice([40, 100])
    frames = torch.randn(count + 2 * FRESH, 1, 32) + offset
    return Trial(model, frames[:count], frames[count:], (np.s_[...], np.s_[-FRESH // 2 :]))


def nested_joins(choice):
    gain, split = 10 ** choice.uniform(0, 2.8), choice.randint(1, 4)
    squashes, layout = choice.random() < 0.5, choice.choice(["rows", "columns", "flat"])

    def level(layer, x):
        y = layer(x).reshape(1, 4, 6)
        rest = y[..., split:]
        return torch.cat([gain * y[..., :split], rest.sigmoid() if squashes else rest], 2)

    def run(first, second, x):
        y = torch.cat([level(first, x), level(second, x)], 1)
        return y.transpose(1, 2) if layout == "columns" else y.flatten(1) if layout == "flat" else y

    is_large = np.broadcast_to(np.arange(6) < split, (8, 6))
    is_large = {"rows": is_large, "columns": is_large.T, "flat": is_large.ravel()}[layout]
    x = torch.randn(choice.choice([32, 64]) + FRESH, 1, 32)
    model = Fn(run, mlp(choice, 24), mlp(choice, 24))
    return Trial(model, x[FRESH:], x[:FRESH], (np.s_[:, 0, is_large], np.s_[:, 0, ~is_large]))


def offsets(choice):
    model, x = mlp(choice, 20), torch.randn(choice.choice([32, 64, 128]) + FRESH, 1, 32)
    size, where = 10 ** choice.uniform(0, 3), choice.choice(["input", "output", "some outputs"])
    slices = (np.s_[...],)
    if where == "input":
        offset = size * torch.rand(32)
        model[0].bias -= model[0].weight @ offset
        x += offset
    elif where == "output":
        model[2].bias += size
    else:
        model[2].bias[:4] += max(size, 10)
        slices = np.s_[..., :4], np.s_[..., 4:]
    return Trial(model, x[FRESH:], x[:FRESH], slices)


KINDS = rare_events, drift, nested_joins, offsets


class Outcome(NamedTuple):
    kind: str
    reported: float
    measured: float
    is_warned: bool
    """A warning that an edge became int16 says nothing of accuracy, and does not count."""

    @property
    def is_too_kind(self):
        return self.reported > self.measured + TOLERANCE_DB and not self.is_warned


@torch.no_grad()
def run_trial(seed):
    torch.manual_seed(seed)
    kind = KINDS[seed % len(KINDS)]
    trial = kind(random.Random(seed))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = ethosc.compile(trial.model.eval(), list(trial.calibration))
    model, loaded = copy.deepcopy(trial.model), LoadedModel(result.pte)
    wanted = np.stack([model(x).numpy().copy() for x in trial.fresh])
    got = np.stack([loaded.run([x.numpy()])[0].copy() for x in trial.fresh])
    (error,) = result.report.errors
    return Outcome(
        kind.__name__,
        min([error.sqnr_db, *(part.sqnr_db for part in error.parts)]),
        min(sqnr(wanted[at], got[at]) for at in trial.slices),
        any("became int16" not in text for text in result.report.warnings),
    )


def main(count=500, first=0):
    trials, warned, too_kind = Counter(), Counter(), Counter()
    for seed in range(first, first + count):
        outcome = run_trial(seed)
        trials[outcome.kind] += 1
        warned[outcome.kind] += outcome.is_warned
        too_kind[outcome.kind] += outcome.is_too_kind
        if outcome.is_too_kind:
            print(f"seed {seed}: {outcome}", flush=True)
    for kind, total in trials.items():
        print(f"{kind}: {total} trials, {warned[kind]} warned, {too_kind[kind]} too kind")
    return int(any(too_kind.values()))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
