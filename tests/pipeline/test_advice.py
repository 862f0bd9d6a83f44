"""The report's advice follows the timing model."""

import pytest
from torch import nn
from witness import samples_for

import ethosc

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.CompileWarning")


def waits_for_flash(model, shape, **options):
    report = ethosc.compile(model, samples_for(shape), precision="int8", **options).report
    is_advised = any("wait for weights from flash" in text for text in report.advice)
    assert is_advised == any(layer.flash_bound for layer in report.layers)
    return is_advised


def test_only_weights_that_come_late_from_flash_are_blamed():
    assert waits_for_flash(nn.Linear(256, 128), (1, 256))
    assert not waits_for_flash(nn.Linear(256, 128), (1, 256), memory_mode="Sram_Only")
    # These weights are copied to SRAM once, and then read there for every block.
    assert not waits_for_flash(nn.Linear(16, 72), (4096, 16), board="grove-vision-ai-v2")
