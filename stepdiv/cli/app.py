"""The commands, and how their errors are shown."""

import gc
import re
import sys
import warnings
from collections.abc import Callable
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
from stepdiv.cli.help_pages import Command, Group
from stepdiv.cli.terminal import fail, note

_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Start": (demo.demo, doctor.doctor),
    "Make traces": (
        run_commands.generate,
        run_commands.score,
        import_command.import_log,
        serve.serve,
    ),
    "Read them": (
        trace_commands.show,
        trace_commands.report,
        trace_commands.review,
        trace_commands.export,
    ),
    "Compare models": (compare_command.compare,),
    "Predict right and wrong": (
        classifier_commands.evaluate,
        classifier_commands.fit,
        classifier_commands.predict,
    ),
    "Try other methods": (estimate.estimate,),
}
"""Under their headings in `--help`, in the order of use."""

app = typer.Typer(
    cls=Group,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_FOR_VLLM = {"allow_extra_args": True, "ignore_unknown_options": True}
for heading, commands in _COMMANDS.items():
    for command in commands:
        app.command(
            "import" if command is import_command.import_log else None,
            cls=Command,
            context_settings=_FOR_VLLM if command is serve.serve else None,
            rich_help_panel=heading,
        )(command)
app.add_typer(study_commands.app, name="study", rich_help_panel="Try other methods")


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
    """
    Watch a language model reason, and see step by step how far to trust it.

    A trace is one response, cut into steps, with the model's uncertainty in each. A run is a
    folder of traces.
    """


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
