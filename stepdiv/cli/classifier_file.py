"""How the commands load a classifier or a gate."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import stepdiv

CheckSettings = Annotated[
    bool, Option(help="Have a classifier refuse traces of another model or other settings.")
]


def load_classifier(file: Path | None, check_settings: bool = True) -> Any:
    if file is None:
        return None
    if file.is_dir():
        raise ValueError(f"{file} is a folder; this takes a file that `stepdiv fit` wrote")
    classifier = stepdiv.load_estimator(file)
    if not check_settings:
        classifier.check_settings = False
    return classifier
