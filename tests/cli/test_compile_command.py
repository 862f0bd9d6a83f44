"""`ethosc compile`, on real compiles."""

import json
import re
from pathlib import Path

import pytest

COMPILE = "compile net.py --calibration data.npy"
HOSTILE = '</script><b>"*/'


def header_bytes(path):
    array = re.search(r"_data\[\d+\].*?\{(.*?)\}", Path(path).read_text(), re.S)[1]
    return bytes(int(byte, 16) for byte in re.findall(r"0x\w\w", array))


def test_one_compile_writes_every_format(ethosc, folder):
    result = ethosc(
        f"{COMPILE} -o m.tflite -o m.H --section .npu --test-vector --report r.html --keep a/b",
        *("-o", folder / "réseau un.pte"),
    )
    assert "wholly on the NPU" in result.stdout
    assert "réseau un.pte (" in result.stdout
    assert result.stderr == ""
    assert header_bytes("m.H") == Path("m.tflite").read_bytes()
    assert 'section(".npu")' in Path("m.H").read_text()
    assert "m_test_output0" in Path("m.H").read_text()
    assert Path("a/b/delegate0.tosa").stat().st_size
    assert "Cycles by module" in Path("r.html").read_text("utf-8")
    assert "ethos-u55-128" in ethosc("inspect", "réseau un.pte").stdout


def test_strict_writes_nothing_if_there_is_a_warning(ethosc):
    result = ethosc("compile net.py -o strict.pte --strict", status=1)
    assert "No calibration data" in result.stderr
    assert not Path("strict.pte").exists()


def test_ranges_set_the_scale_of_an_output(ethosc):
    report = json.loads(ethosc(f"{COMPILE} -o m.pte --io int8 --ranges output0=-8,8 --json").stdout)
    assert report["outputs"][0]["scale"] == pytest.approx(16 / 255, rel=1e-3)


def test_a_hostile_name_stays_text_and_cycles_add_up(ethosc):
    text = ethosc("compile net.py:hostile -o m.pte -o m.h --report r.html --int16", HOSTILE).stdout
    page = Path("r.html").read_text("utf-8")
    assert "&lt;/script&gt;&lt;b&gt;&#34;*/" in page
    assert not re.search("</script|<b>", page)
    code = re.sub(r"/\*.*?\*/", "", Path("m.h").read_text(), flags=re.S)
    assert not re.search(r"script|\*/", code)
    assert header_bytes("m.h") == Path("m.pte").read_bytes()

    cycles = int(re.search(r"estimated ([\d,]+) cycles", text)[1].replace(",", ""))
    for section in "modules", "sources":
        rows = re.search(f'id="{section}">(.*?)</section>', page, re.S)[1]
        amounts = re.findall(r'<div class="row" .*?"amount">([\d,]+)', rows, re.S)
        assert len(amounts) > 1
        assert sum(int(amount.replace(",", "")) for amount in amounts) == cycles


def test_a_fallback_is_placed_in_the_model_as_plain_text(ethosc, folder):
    name = f"{HOSTILE}[red]\x1b[2J"
    (folder / "odd.py").write_text(
        (folder / "net.py").read_text() + "class Outer(nn.ModuleDict):\n"
        f"    def forward(self, x): return self[{name!r}](x)\n"
        f"ModelUnderTest = Outer({{{name!r}: sorting}}).eval()\n"
    )
    place = rf"sort in {HOSTILE}[red]\x1b[2J (odd.py:13)"
    assert place in ethosc("compile odd.py -o m.pte").stdout
    assert place in ethosc("compile odd.py -o m.pte --require-npu", status=1).stderr


def test_a_refused_tflite_writes_nothing(ethosc):
    Path("m.pte").write_bytes(b"old")
    result = ethosc("compile net.py:sorting -o m.pte -o m.tflite --report r.html", status=1)
    assert "sort (net.py:13)" in result.stderr
    assert Path("m.pte").read_bytes() == b"old"
    assert not Path("m.tflite").exists()
    assert not Path("r.html").exists()


def test_flags_reach_the_compiler_in_any_spelling(ethosc):
    result = ethosc(
        f"{COMPILE} -o m.pte --json --accelerator-config ethos-u55-256 --optimize Size "
        "--system_config Ethos_U55_Deep_Embedded --memory_mode Sram_Only --sram-budget 64KiB "
        "--pixels --mean 0.5,0.4,0.3 --std 0.25 --input-layout nhwc --io int8 --no-verify "
        "--weight-loss 0 --require-npu"
    )
    report = json.loads(result.stdout)
    system, image = report["system"], report["inputs"][0]
    assert (system["chip"], system["memory_mode"]) == ("ethos-u55-256", "Sram_Only")
    assert system["system_config"] == "Ethos_U55_Deep_Embedded"
    assert (report["sram_limit_bytes"], report["check"]) == (65536, None)
    assert [image["shape"][axis] for axis in image["dim_order"]] == [1, 8, 8, 3]
    assert sum(layer["cycles"] for layer in report["layers"]) == report["cycles"]


def test_state_shares_a_scale(ethosc):
    command = "compile net.py:cell -o m.pte --json --state h=1 --precision int16 --board openmv-ae3"
    report = json.loads(ethosc(command).stdout)
    given, made = report["inputs"][1], report["outputs"][1]
    assert (given["dtype"], given["scale"]) == ("int16", made["scale"])
    assert report["system"]["board"] == "openmv-ae3"


def test_an_sqnr_is_reached_or_refused(ethosc):
    assert "cannot be reached" in ethosc(f"{COMPILE} -o m.pte --min-sqnr 99", status=1).stderr
    assert not Path("m.pte").exists()
    assert "for a goal of 55 dB" in ethosc(f"{COMPILE} -o m.pte --min-sqnr 55").stdout


def test_a_budget_out_of_reach_fails(ethosc):
    assert "the budget is" in ethosc(f"{COMPILE} -o m.pte --sram-budget 16", status=1).stderr
    assert not Path("m.pte").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk_is_reported(ethosc):
    Path("m.pte").symlink_to("/dev/full")
    result = ethosc("compile net.py:cell -o m.pte", status=2)
    assert result.stderr == "error: cannot write m.pte: No space left on device\n"
