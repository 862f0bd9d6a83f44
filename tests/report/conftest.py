"""Reports built from figures, so that rendering is tested without compiling."""

import dataclasses
import random

import pytest

from ethosc import metrics
from ethosc.report import Report, data


def _layers(count):
    draw = random.Random(0)
    for index in range(count):
        module = f"backbone.{index // 100}.block{index % 100 // 2}.conv{index % 2}"
        place = data.Place("conv2d", module, f"model.py:{10 + index % 37}")
        cycles, sram, weights = (draw.randint(1, most) for most in (9000, 90000, 900))
        yield data.LayerCost(place, cycles, 64 * cycles, sram, weights, index % 5 == 0)


@pytest.fixture
def make_report():
    """Makes a sound report, from a count or a list of layers, and any fields to change."""

    def make(layers=4, **changes):
        layers = tuple(_layers(layers) if isinstance(layers, int) else layers)
        cycles = sum(layer.cycles for layer in layers)
        sram = max((layer.sram_bytes for layer in layers), default=0)
        report = Report(
            system=data.SystemSummary("ethos-u55-128", "High_End", "Shared_Sram", 5e8, None, True),
            delegates=1,
            fully_delegated=True,
            fallbacks=(),
            cycles=cycles,
            seconds=cycles / 5e8,
            sram_bytes=sram,
            sram_limit_bytes=128 << 10,
            scratch_bytes=sram,
            fast_scratch_bytes=0,
            flash_bytes=sum(layer.weight_bytes + 100 for layer in layers),
            check="the command stream, in the simulator",
            inputs=(),
            outputs=(),
            samples=16,
            reference="the float model, on calibration samples",
            errors=(metrics.OutputError("output0", 35.0, 0.9998, 0.02, 0.0, None),),
            blame=tuple(data.Blame(x.place, 1 / len(layers), "try int16") for x in layers),
            layers=layers,
            timeline=tuple(data.Moment(x.place, x.cycles, x.sram_bytes) for x in layers),
            weight_trade=None,
            promotion=None,
            warnings=(),
            notes=(),
            advice=(),
        )
        return dataclasses.replace(report, **changes)

    return make


@pytest.fixture
def named_everywhere(make_report):
    """Makes a report with one name in every field that the model's author controls."""

    def make(name):
        place = data.Place(name, name, name)
        return make_report(
            [data.LayerCost(place, 900, 0, 5000, 70, True), *_layers(3)],
            fully_delegated=False,
            fallbacks=(data.Fallback(place, name),),
            errors=(
                metrics.OutputError(name, 5.0, 0.8, 2.0, 0.1, 0.5, (metrics.PartError(name, 1.0),)),
            ),
            warnings=(name,),
            notes=(name,),
            advice=(name,),
        )

    return make
