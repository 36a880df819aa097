"""What a command's output must not replace."""

from pathlib import Path

import stepdiv
from stepdiv.core.trace import folder
from stepdiv.toolkit.files.verdicts import is_review_list


def check_output(output: Path | None, *inputs: str | Path | None) -> None:
    if output is None:
        return
    for source in map(Path, filter(None, inputs)):
        if output.exists() and source.exists() and output.samefile(source):
            raise ValueError(
                f"-o would overwrite {source}, which this command reads; choose another"
            )
    for path in (output.absolute(), output.resolve()):
        if folder.is_part(path):
            raise ValueError(f"-o names a part of the run {path.parent}; choose another file")
    if output.is_file() and is_review_list(output):
        raise ValueError(f"{output} is a review list, and may hold verdicts; choose another name")


def check_traces_output(output: Path | None, *inputs: str | Path | None) -> None:
    """For a command that saves its traces only after long work."""
    check_output(output, *inputs)
    if output and (
        output.suffix != ".safetensors" or output.is_dir() or not output.parent.is_dir()
    ):
        raise ValueError(f"-o must name a .safetensors file in a folder that exists, got {output}")


def check_classifier_output(output: Path, *inputs: str | Path | None) -> None:
    """Nobody means to keep a classifier in place of a log, a table or traces."""
    check_output(output, *inputs)
    if output.is_file() and output.stat().st_size:
        try:
            stepdiv.load_estimator(output)
        except ValueError:
            raise ValueError(
                f"{output} exists, and is no classifier; choose another name"
            ) from None
