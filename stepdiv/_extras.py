"""Imports a library that only an extra installs."""

import importlib
from typing import Any


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'this needs {error.name}; in stepdiv\'s folder, run: pip install ".[{extra}]"'
        ) from error
