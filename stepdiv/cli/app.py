"""The commands, and how their errors are shown."""

import gc
import re
import sys
import warnings
from typing import Annotated

import typer

from stepdiv import __version__
from stepdiv.cli import (
    classifier_commands,
    compare_command,
    demo,
    doctor,
    estimate,
    import_command,
    run_commands,
    serve,
    study_commands,
    trace_commands,
)
from stepdiv.cli.terminal import fail, note

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    run_commands.generate,
    run_commands.score,
    compare_command.compare,
    trace_commands.show,
    trace_commands.export,
    trace_commands.review,
    trace_commands.report,
    estimate.estimate,
    classifier_commands.fit,
    classifier_commands.predict,
    classifier_commands.evaluate,
    doctor.doctor,
):
    app.command()(command)
app.command("import")(import_command.import_log)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    serve.serve
)
app.add_typer(study_commands.app, name="study")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stepdiv {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Watch a language model reason, and see step by step how far to trust it."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    said: set[str] = set()

    def show(message: Warning | str, *where: object, **more: object) -> None:
        # A command that works a batch at a time meets the same thing in each, with other figures.
        if (kind := re.sub(r"[-\d.]+", "", str(message))) not in said:
            said.add(kind)
            note(f"warning: {message}")

    warnings.showwarning = show
    gc.freeze()  # or every collection goes through all that torch has imported
    try:
        app(prog_name="stepdiv")
    except (ValueError, OSError, ImportError) as error:
        fail(str(error))
