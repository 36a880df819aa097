"""Writes api.md from the docstrings: python docs/make_api.py"""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

import torch

MODULES = ("", ".vllm", ".metrics", ".estimators", ".report", ".plot")
OPENING = """# API reference

`python docs/make_api.py` writes this page from the docstrings.
The classifiers also have scikit-learn's usual methods.
"""


def call(name, value):
    """Its signature, without annotations and addresses."""
    parameters = inspect.signature(value).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    text = str(inspect.Signature(plain))
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", text).replace("<factory>", "…")


def markdown(docstring):
    """Its lists of arguments and attributes become Markdown's."""

    def as_list(section):
        lines = re.sub(r"\n +", " ", textwrap.dedent(section[1]))
        return re.sub(r"(?m)^([\w*, ]+):", r"- `\1`:", lines)

    return re.sub(r"(?m)^(?:Args|Attributes):\n((?: .*\n?)+)", as_list, docstring)


def entry(name, value, level):
    own = value.fget if isinstance(value, property) else value
    made_up = (own.__doc__ or "").startswith(f"{name}(")  # as a dataclass makes one
    yield f"{'#' * level} {name}"
    if not isinstance(value, property):
        yield f"`{call(name, value)}`"
    if own.__doc__ and not made_up:
        yield markdown(inspect.cleandoc(own.__doc__))
    for member in sorted(dir(value)) if inspect.isclass(value) else ():
        found = getattr(value, member, None)
        function = found.fget if isinstance(found, property) else found
        ours = inspect.isroutine(function) and str(getattr(function, "__module__", "")).startswith(
            "stepdiv"
        )
        if ours and function.__doc__ and not member.startswith("_"):
            yield from entry(f"{name}.{member}", found, level + 1)


def is_op(schema):
    """Whether it is of a public op of stepdiv's."""
    return re.match(r"stepdiv::[^_]", schema.name)


def page():
    parts = [OPENING.strip()]
    for module in (importlib.import_module(f"stepdiv{name}") for name in MODULES):
        parts.append(f"## {module.__name__}")
        for name in sorted(module.__all__, key=str.lower):
            if callable(value := getattr(module, name)):
                parts += entry(name, value, 3)
    schemas = (
        str(x).removeprefix("stepdiv::") for x in torch._C._jit_get_all_schemas() if is_op(x)
    )
    parts += ["## torch.ops.stepdiv", "\n".join(f"- `{schema}`" for schema in sorted(schemas))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
