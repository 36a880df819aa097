"""The commands, and how their errors are shown."""

import typer

from stepdiv.cli import demo, doctor
from stepdiv.cli.terminal import fail

app = typer.Typer(
    help="Watch a language model reason, and see step by step how far to trust it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, doctor.doctor):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="stepdiv")
    except (ValueError, OSError, ImportError) as error:
        fail(str(error))
