"""The page as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from ethosc.report.html import render

HOSTILE = '</script><b>"*/'
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# The page has no script and allows none, so an outer page frames it and takes the measurements.
PROBE = """
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")]
  .map(({contentDocument: page, contentWindow: view}) => {
    const all = selector => [...page.querySelectorAll(selector)];
    const number = cell => Number(cell.textContent.replaceAll(",", ""));
    const sum = selector => all(selector).map(number).reduce((a, b) => a + b, 0);
    const root = page.documentElement, style = view.getComputedStyle(page.body);
    const height = root.scrollHeight;
    page.querySelector("#modules details:not([open]) > summary")?.click();
    const heightAfterClick = root.scrollHeight;
    all("details").forEach(details => details.open = true);
    return {
      height, heightAfterClick, paper: style.backgroundColor, ink: style.color,
      overflow: root.scrollWidth - root.clientWidth,
      text: page.body.innerText,
      tags: [...new Set(all("*").map(element => element.localName))],
      links: all("[src], [href]").length + view.performance.getEntriesByType("resource").length,
      sections: all("section").map(section => section.id),
      topCycles: sum("#modules > .row:not(.total) .amount, #modules > details > summary .amount"),
      layerCycles: sum("#modules div.row:not(.total) .amount"),
      sourceCycles: sum("#sources div.row:not(.total) .amount"),
      peakHeight: page.querySelector(".peak")?.getBoundingClientRect().height,
    };
  }));
"""


@pytest.fixture
def browse(tmp_path):
    """Measures each (report, width, colour scheme)."""
    chromium = shutil.which("chromium")
    if chromium is None:
        assert not os.environ.get("CI"), "CI must have chromium on PATH"
        pytest.skip("chromium is not on PATH")

    def measure(*views):
        frames = (
            f'<iframe style="width:{width}px;color-scheme:{scheme}" '
            f'srcdoc="{html.escape(render(report))}"></iframe>'
            for report, width, scheme in views
        )
        page = tmp_path / "frames.html"
        page.write_text(f"<meta charset=utf-8><script>{PROBE}</script>{''.join(frames)}", "utf-8")
        as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        profile = f"--user-data-dir={tmp_path / 'profile'}"
        command = [chromium, *FLAGS, *as_root, profile, "--dump-dom", page.as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
        return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))

    return measure


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour))) / (3 * 255)


def test_the_page_is_readable_and_names_stay_text(browse, named_everywhere, make_report):
    hostile, long = named_everywhere(HOSTILE), named_everywhere("long_name" * 30)
    empty = make_report(0, delegates=0, fully_delegated=False, errors=(), check=None)
    light, dark, narrow, bare = browse(
        (hostile, 1000, "light"),
        (hostile, 1000, "dark"),
        (long, 340, "light"),
        (empty, 340, "dark"),
    )
    sections = "verdict modules operators sram flash errors blame fallbacks advice notes"
    assert " ".join(light["sections"]) == sections
    assert f"{HOSTILE} in {HOSTILE} ({HOSTILE}): {HOSTILE}" in light["text"]
    assert not {"script", "b"} & set(light["tags"])
    assert light["links"] == 0
    assert brightness(light["paper"]) - brightness(light["ink"]) > 0.7
    assert brightness(dark["ink"]) - brightness(dark["paper"]) > 0.7
    assert narrow["overflow"] == 0
    assert bare["sections"] == ["verdict"]


def test_two_thousand_layers_fold_away_and_add_up(browse, make_report):
    report = make_report(2000)
    (page,) = browse((report, 1000, "light"))
    assert page["height"] < 2600
    assert page["heightAfterClick"] > page["height"]
    assert page["topCycles"] == page["layerCycles"] == page["sourceCycles"] == report.cycles
    peak = max(report.timeline, key=lambda moment: moment.sram_bytes)
    assert f"at {peak.place}." in page["text"]
    assert page["peakHeight"] > 50
