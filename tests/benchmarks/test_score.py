"""The scoring and the page, on made-up results."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import page, score
from benchmarks.__main__ import main
from benchmarks.store import Row, Store
from benchmarks.targets import MAIN

SPLIT = {"status": "split"}


def npu(cycles: int, sram: float, sqnr: float = 40.0, **more: object) -> Row:
    both = {"cycles": cycles, "corrected_cycles": cycles}
    return {"status": "npu", **both, "sram_kib": sram, "sqnr_db": sqnr, **more}


@pytest.fixture
def peers(tmp_path: Path) -> Store:
    store, names = Store(tmp_path / "results"), ["conv/a", "conv/b", "pool/c", "net/d"]
    store.write("ideal", None, {name: {"sqnr_db": 40.0} for name in names}, {})
    sized = npu(1000, 100, size={"sram_kib": 70})
    for flow, rows in {
        "executorch": [npu(100, 10), SPLIT, SPLIT, sized],
        "tflite": [npu(200, 1), npu(100, 10), SPLIT, npu(2000, 10)],
    }.items():
        store.write(flow, MAIN, dict(zip(names, rows, strict=True)), {flow: "1.0"})
    return store


@pytest.fixture
def store(peers: Store) -> Store:
    rows = {
        "conv/a": npu(25, 5),
        "conv/b": npu(100, 20),
        "pool/c": npu(7, 1, 30.0),
        "net/d": npu(800, 90),
    }
    peers.write("ethosc", MAIN, rows, {})
    return peers


def written(store: Store) -> str:
    page.write(store, store.folder / "page.md")
    return (store.folder / "page.md").read_text()


@pytest.mark.parametrize(
    ("name", "ours", "others", "failed"),
    [
        ("conv/a", npu(105, 1, 38.5), [npu(100, 1)], []),
        ("conv/a", npu(106, 1), [npu(100, 1)], ["speed"]),
        ("conv/a", npu(200, 1), [npu(100, 1, 37.0)], []),
        ("conv/a", npu(200, 1, corrected_cycles=200), [npu(100, 1, corrected_cycles=400)], []),
        ("conv/a", npu(50, 1, corrected_cycles=200), [npu(99, 1, corrected_cycles=99)], ["speed"]),
        ("conv/a", npu(1, 1, 38.4), [npu(100, 1, 60.0)], ["accuracy"]),
        ("conv/a", npu(1, 1, 35.9), [], ["accuracy"]),
        ("net/a", npu(1, 1, 22.0), [], []),
        ("reported/a", npu(1, 1, 21.9), [], ["accuracy"]),
        ("conv/a", SPLIT, [], ["coverage"]),
    ],
)
def test_faults(name: str, ours: Row, others: list[Row], failed: list[str]) -> None:
    assert [check for check, _ in score.faults(name, ours, {"sqnr_db": 40}, others)] == failed


def test_means_take_both_figures_from_the_faster_peer(store: Store) -> None:
    lines, short = score.verdict(score.contests(store, MAIN), bars=False)
    assert "operators 0.50x cycles, 1.00x SRAM (n=2)" in lines[-1]
    assert "networks 0.80x cycles, 0.90x SRAM (n=1)" in lines[-1]
    assert short == 1


def test_page_gives_the_figures_the_losses_and_a_chart(store: Store) -> None:
    store.write("ethosc-size", MAIN, {"net/d": npu(1200, 40)}, {})
    store.write("floor", MAIN, {"net/d": {"MACs": 5, "SRAM": 2, "flash": 600}}, {})
    times = {"net/d": {"ethosc": 1.0, "executorch": 4.0}}
    times["net/e"] = {"ethosc": 9.0, "executorch": None}
    store.write("timing", MAIN, times, {"machine": "abacus"})
    probes = {f"scaling/steps_{n}": {"seconds": n / 5 + 2, "peak_mib": 500} for n in (20, 200)}
    store.write("scaling", MAIN, probes, {"machine": "abacus"})
    text = written(store)
    for wanted in (
        "| Cases on the NPU: ExecuTorch | 2 of 4 |",
        "for size: ethosc | 1.20x cycles, 0.40x SRAM (n=1) |",
        "| `net/d` | 1,200 / 40.0 | 70.0 | - |",
        "against ExecuTorch | 0.25x (n=1) |",
        "| 6.0 to 42.0 | 7.0x |",
        "Hardware: abacus.",
        "| `net/d` | 600 flash | 800 / 90.0 / 40.0 |",
    ):
        assert wanted in text
    losses = text.split("## Cases we lose")[1].split("##")[0]
    assert "`conv/b` | 100.0% more SRAM" in losses
    assert "`pool/c` | short on accuracy" in losses
    assert "conv/a" not in losses
    dots = ElementTree.parse(store.folder / "page.svg").findall("{*}circle")
    assert len(dots) == 2 * 3


def test_cycles_are_the_mean_of_both_estimates_or_else_velas() -> None:
    assert score.cycles(npu(100, 1, corrected_cycles=200, vela_cycles=7)) == 150
    assert score.cycles({"status": "npu", "vela_cycles": 7}) == 7


def test_page_leaves_out_what_was_not_measured(peers: Store) -> None:
    text = written(peers)
    assert "## Every case" in text
    for absent in ("## Cases we lose", "## Compile time", "page.svg", ": ethosc |"):
        assert absent not in text


def test_check_fails_only_for_cases_that_fall_short(store: Store) -> None:
    options = ["--page-only", "--check", f"--target={MAIN}", f"--results={store.folder}"]
    options.append(f"--page={store.folder / 'page.md'}")
    assert main([*options, "conv/*"]) == 0
    assert main([*options, "pool/*"]) == 1


def test_results_in_another_format_are_refused(tmp_path: Path) -> None:
    (tmp_path / "ideal.json").write_text('{"format": 0}')
    with pytest.raises(ValueError, match="not in format"):
        Store(tmp_path).rows("ideal")
