from pathlib import Path

from typer.testing import CliRunner

from ethosc.cli.app import app


def test_the_operators_page_is_what_the_registries_say():
    table = CliRunner().invoke(app, ["ops", "--markdown"]).output
    assert "`conv2d`" in table
    assert table in (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
