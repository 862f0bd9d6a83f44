"""The command line. A command imports torch only once its arguments have been checked."""

from ethosc.cli.process import quick_start_and_exit

__all__ = ["main"]


def main() -> None:
    with quick_start_and_exit():
        from ethosc.cli.app import app
        from ethosc.cli.terminal import private_stdout

        with private_stdout():
            app(prog_name="ethosc")
