"""The summary of a compile, and the text of a validation."""

import pytest

from ethosc import metrics
from ethosc.report import Validation, data, wording

SORT = data.Place("sort", "head.rank", "model.py:41")


def test_a_sound_compile_is_summed_up_in_a_few_lines(make_report):
    report = make_report(2000, cycles=1_250_000, seconds=0.0025, sram_bytes=64 << 10)
    assert str(report).splitlines() == [
        "Compiled for ethos-u55-128 at 500 MHz (High_End, Shared_Sram)",
        "  runs   wholly on the NPU, in 1 delegate",
        "  time   an estimated 1,250,000 cycles, 2.50 ms",
        "  SRAM   64.0 KiB of 128.0 KiB (50.0%)",
        f"  flash  {report.flash_bytes / 1024:,.1f} KiB",
        "  check  bit-exact: the command stream, in the simulator",
        "",
        "Error against the float model, on calibration samples",
        "  output0  35.0 dB SQNR, largest error 0.02",
    ]


def test_a_fallback_says_which_where_and_why(make_report):
    fallbacks = (data.Fallback(SORT, "it has no lowering"),)
    text = str(make_report(delegates=2, fully_delegated=False, fallbacks=fallbacks))
    assert "2 delegates, with 1 operator on the CPU" in text
    assert "  sort in head.rank (model.py:41)\n    it has no lowering" in text
    assert "for the NPU's part only" in text


def test_a_model_with_no_delegate_claims_no_time(make_report):
    text = str(make_report(0, delegates=0, fully_delegated=False, check=None))
    assert "wholly on the CPU" in text
    assert "cycles" not in text


def test_too_much_sram_and_a_skipped_check_are_told(make_report):
    text = str(make_report(sram_bytes=130 << 10, check=None))
    assert "2.0 KiB over the limit of 128.0 KiB" in text
    assert "check  skipped" in text


def test_scratch_outside_the_sram_is_told(make_report):
    report = make_report(sram_bytes=8 << 10, fast_scratch_bytes=8 << 10, scratch_bytes=4 << 10)
    assert "other RAM  4.0 KiB" in str(report)


@pytest.mark.parametrize(
    ("error", "blamed"),
    [
        (metrics.OutputError("y", 12.0, 0.9, 1.0, 0.0, None), True),
        (
            metrics.OutputError("y", 45.0, 1.0, 1.0, 0.0, None, (metrics.PartError("rows", 3.0),)),
            True,
        ),
        (metrics.OutputError("y", None, None, 1.0, None, 0.6), True),
        (metrics.OutputError("y", None, None, 0.0, None, 1.0), False),
        (metrics.OutputError("y", 45.0, 1.0, 0.1, 0.0, 0.75), False),
    ],
)
def test_blame_is_shown_only_when_accuracy_is_poor(make_report, error, blamed):
    assert str(make_report(50, errors=(error,))).count("try int16") == (3 if blamed else 0)


def test_trades_are_priced(make_report):
    trade = data.WeightTrade(0.5, 0.31, ((SORT, 6.0),))
    promotion = data.Promotion(25.0, 26.0, (SORT,), 1000, 1800)
    spending = data.Spending((SORT,), (), (), 1000, 64)
    text = str(make_report(weight_trade=trade, promotion=promotion, spending=spending, cycles=1800))
    assert "0.31 dB of the 0.5 dB" in text
    assert "reached 26.0 dB, for a goal of 25 dB" in text
    assert "1 layer in int16, for 80.0% more cycles than int8" in text


def test_names_cannot_act_on_the_terminal(named_everywhere):
    text = str(named_everywhere("[red]\x1b[2J\nfake\u202e"))
    assert r"[red]\x1b[2J\nfake\u202e" in text
    assert all(line.isprintable() and not line.startswith("fake") for line in text.split("\n"))


def test_a_validation_has_every_figure_that_applies():
    parts = (metrics.PartError("scores", 9.5),)
    errors = (metrics.OutputError("logits", 31.25, 0.99961, 0.125, 0.002, 0.98, parts, 0.91, 0.92),)
    blame = (data.Blame(SORT, 0.4, "try --int16 head"),)
    lines = str(Validation("the simulator", 50, errors, blame, ("Skipped a.txt",))).split("\n")
    assert lines[0] == "Ran 50 samples on the simulator"
    assert " ".join(lines[2].split()) == "logits 31.2 dB 0.99961 0.125 0.2% 98.0% 91.0% 92.0%"
    assert " ".join(lines[3].split()) == "scores 9.5 dB"
    assert lines[-4:] == [
        "  40.0%  sort in head.rank (model.py:41)",
        "         try --int16 head",
        "",
        "note: Skipped a.txt",
    ]


def test_columns_that_apply_to_no_output_are_left_out():
    mask = metrics.OutputError("mask", None, None, 1.0, None, 0.97)
    assert wording.error_table([mask])[0] == ["output", "largest error", "agreement"]


def test_a_share_is_not_rounded_to_all_or_nothing():
    assert list(map(wording.percent, (0, 1e-5, 0.99999, 1))) == ["0%", "<0.1%", ">99.9%", "100%"]
