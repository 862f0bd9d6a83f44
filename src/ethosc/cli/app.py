"""The `ethosc` program: its commands, and the options that they share."""

import functools
import inspect as reflection
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ethosc import __version__
from ethosc.cli.arguments import OptionalValues
from ethosc.cli.compile import compile
from ethosc.cli.guard import guarded
from ethosc.cli.inspect import inspect
from ethosc.cli.ops import ops
from ethosc.cli.project import project
from ethosc.cli.run import run
from ethosc.cli.targets import targets
from ethosc.cli.validate import validate

_ALIASES = {"accelerator-config": "target", "optimize": "optimise"}

Debug = Annotated[
    bool, typer.Option("--debug", help="Show tracebacks, and torch's logs and warnings.")
]


def _usual_spelling(name: str) -> str:
    """Accepts Vela's and ExecuTorch's spellings of a flag without listing them in the help."""
    name = name.replace("_", "-")
    return _ALIASES.get(name, name)


app = typer.Typer(
    name="ethosc",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": _usual_spelling,
    },
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ethosc {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    debug: Debug = False,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A compiler from PyTorch, .tflite and ONNX to Arm Ethos-U NPUs."""


def _register(command: Callable[..., None]) -> None:
    """Adds a plain function as a command that takes --debug and reports its own failures."""

    @functools.wraps(command)
    def wrapper(context: typer.Context, debug: bool, **arguments: Any) -> None:
        with guarded(debug=debug or context.find_root().params["debug"]):
            command(**arguments)

    # Typer reads a command's options from its signature and annotations.
    own = reflection.signature(command, eval_str=True).parameters.values()
    keyword = functools.partial(reflection.Parameter, kind=reflection.Parameter.KEYWORD_ONLY)
    parameters = [
        *own,
        keyword("context", annotation=typer.Context),
        keyword("debug", annotation=Debug, default=False),
    ]
    wrapper.__signature__ = reflection.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(cls=OptionalValues)(wrapper)


for _command in compile, validate, project, run, inspect, ops, targets:
    _register(_command)
