"""Runs the examples of each page, in order and in one namespace.

That is every `python` block, and each line of an `sh` block that starts with `ethosc` or
`python -c`. A block is left out if the line before it is `<!-- not run -->`.
"""

import ast
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from ethosc.cli.app import app

ROOT = Path(__file__).parents[2]
NOT_RUN = "<!-- not run -->"
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    language: str
    code: str


def examples_in(text):
    for block in BLOCK.finditer(text):
        before, language, code = text[: block.start()], block[1], textwrap.dedent(block[2])
        if before.rstrip().endswith(NOT_RUN):
            continue
        if language == "python":
            # Padded, so that a traceback gives the line of the page.
            yield Example("python", "\n" * (before.count("\n") + 1) + code)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("ethosc "):
                    yield Example("sh", line)
                elif line.startswith("python -c "):
                    yield Example("python", shlex.split(line)[2])


def run_command(line):
    _, *words = shlex.split(line, comments=True)
    redirected = words[-2:-1] == [">"]
    result = CliRunner().invoke(app, words[:-2] if redirected else words, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    if redirected:
        Path(words[-1]).write_text(result.stdout, "utf-8")


PAGES = {
    page: examples
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (examples := list(examples_in(page.read_text("utf-8"))))
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page):
    namespace = {"__name__": "__main__"}
    for language, code in PAGES[page]:
        if language == "python":
            exec(compile(code, page, "exec"), namespace)
        else:
            run_command(code)


def test_only_marked_blocks_and_other_programs_are_left_out():
    page = (
        "```text\nethosc a\n```\n"
        "```sh\nmake demo\nethosc b \\\n-o c\n```\n"
        f"{NOT_RUN}\n```python\nd\n```\n"
        "- In a list:\n  ```python\n  e\n  ```\n"
    )
    found = [(language, code.split()) for language, code in examples_in(page)]
    assert found == [("sh", ["ethosc", "b", "-o", "c"]), ("python", ["e"])]


def test_the_troubleshooting_page_quotes_real_messages():
    trees = (ast.parse(path.read_text("utf-8")) for path in ROOT.glob("src/**/*.py"))
    nodes = (x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Constant))
    messages = "\n".join(str(x.value) for x in nodes)
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8").partition("## The board")[0]
    keys = re.findall(r"`(.+?)`", "".join(re.findall(r"^\| (`.+?) \|", page, re.MULTILINE)))
    assert len(keys) > 10
    assert [key for key in keys if key not in messages] == []


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda x: x.name
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in headings}
