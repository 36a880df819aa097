"""The rules of docs/architecture.md, checked on the source's syntax. Nothing is imported."""

import ast
import re
import sys
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# A package may import only those before it.
CORE = ["ops", "answers", "trace", "tracking", "scoring"]
ORDER = [*CORE, "hosts", "metrics", "files", "predict", "runs", "report", "estimators", "cli"]
# What stands beside the packages belongs with these.
BESIDE = {"kernels": "ops", "vllm": "hosts", "plot": "report", "__main__": "cli"}

OF_THE_CORE = {"torch", "numpy", "safetensors"}
# The library that a package adapts, and those that come with it.
ADAPTED = {
    "ops": {"triton"},
    "answers": {"regex", "dateutil", "sympy", "math_verify"},  # only to compare answers
    # jinja2 raises a chat template's errors, and accelerate offloads weights.
    "scoring": {"transformers", "jinja2", "accelerate"},
}
# Only for showing a trace, and so only inside a function. `re` has no grapheme clusters.
FOR_DISPLAY = {"trace": {"pandas", "regex"}}
# These Triton kernels have the names of the files in core/ops whose ops they compute.
NAMED_ALIKE = {"stepdiv/kernels/gradients.py", "stepdiv/kernels/stats.py"}
NOT_ON_WINDOWS = {"curses", "fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"}
DISTRIBUTIONS = {"PIL": "pillow", "dateutil": "python-dateutil", "sklearn": "scikit-learn"}


def package_of(name):
    """None for another library, and for what all packages share, such as `stepdiv._extras`."""
    library, first, second, *_ = f"{name}..".split(".")
    if library != "stepdiv":
        return None
    if first in ("core", "toolkit"):
        return second or None
    return BESIDE.get(first, first if first in ORDER else None)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def called(node, *names):
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names


@dataclass
class Module:
    path: str
    text: str

    @cached_property
    def nodes(self):
        return list(ast.walk(ast.parse(self.text)))

    @cached_property
    def name(self):
        return self.path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    @cached_property
    def package(self):
        return package_of(self.name)

    @cached_property
    def imports(self):
        """Pairs of a local name and the full name that it stands for."""
        found = []
        for node in self.nodes:
            if isinstance(node, ast.Import):
                found += [(each.asname, each.name) for each in node.names]
                found += [(x.name.split(".")[0],) * 2 for x in node.names if not x.asname]
            elif isinstance(node, ast.ImportFrom):
                above = self.path.split("/")[: -node.level] if node.level else []
                source = ".".join([*above, *filter(None, [node.module])])
                found += [(x.asname or x.name, f"{source}.{x.name}") for x in node.names]
            elif called(node, "import_module", "optional") and node.args:
                name = re.match(r"f?'([\w.]+)", ast.unparse(node.args[0]))
                found += [(None, name[1])] if name else []
        return found

    @cached_property
    def uses(self):
        """The full names that it imports, or reaches as attributes of what it imports."""
        found, local = {name for _, name in self.imports}, dict(self.imports)
        for node in self.nodes:
            if isinstance(node, ast.Attribute):
                chain = re.fullmatch(r"(\w+)([\w.]+)", ast.unparse(node))
                if chain and chain[1] in local:
                    found.add(local[chain[1]] + chain[2])
        return found

    @cached_property
    def libraries(self):
        return {name.split(".")[0] for name in self.uses} - {"stepdiv"}

    @cached_property
    def defines(self):
        """Its functions, classes, variables and the attributes that it gives `self`."""
        found = {
            n.name
            for n in self.nodes
            if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        }
        for node in self.nodes:
            if isinstance(getattr(node, "ctx", None), ast.Store):
                found.add(ast.unparse(node).removeprefix("self."))
        return found

    @cached_property
    def touches(self):
        """The private attributes that it uses, of any object."""
        found = {node.attr for node in self.nodes if isinstance(node, ast.Attribute)}
        for node in self.nodes:
            if called(node, "getattr", "setattr", "hasattr"):
                found.add(ast.unparse(node.args[1]).strip("'"))
        return set(filter(is_private, found))

    @cached_property
    def published(self):
        assigned = (node for node in self.nodes if isinstance(node, ast.Assign))
        lists = (n.value for n in assigned if ast.unparse(n.targets[0]) == "__all__")
        return next(map(ast.literal_eval, lists), [])


def edges(modules):
    """Each use of one package by another. A name that `stepdiv` exports counts where it is from."""
    exported = dict(modules["stepdiv"].imports)
    for module in modules.values():
        for name in module.uses if module.package else ():
            home = exported.get(f"{name}.".split(".")[1]) if name.startswith("stepdiv.") else None
            if (other := package_of(home or name)) not in (None, module.package):
                yield module, name, other


def the_core_needs_few_libraries(modules):
    for module in modules.values():
        if module.package in CORE:
            allowed = OF_THE_CORE | ADAPTED.get(module.package, set()) | sys.stdlib_module_names
            at_the_top = re.findall(r"^(?:import|from) (\w+)", module.text, re.M)
            allowed |= FOR_DISPLAY.get(module.package, set()).difference(at_the_top)
            yield from ((module.path, name) for name in module.libraries - allowed)


def packages_import_only_earlier_ones(modules):
    for module in modules.values():
        shared = module.path.count("/") == 1 or module.name in ("stepdiv.core", "stepdiv.toolkit")
        if module.package not in ORDER and not shared:
            yield module.path, "has no place in the order"
    for module, name, other in edges(modules):
        if module.package in ORDER and other in ORDER[ORDER.index(module.package) :]:
            yield module.path, name


def the_core_is_used_only_by_what_it_publishes(modules):
    """The hosts are exempt, since they feed the tracker's own machinery."""
    for module, name, other in edges(modules):
        if module.package not in (*CORE, "hosts") and other in CORE:
            parts = name.split(".")
            depth = 3 if parts[1] == "core" else 1
            owner = modules[".".join(parts[:depth])]
            if parts[depth:] and parts[depth] not in owner.published:
                yield module.path, ".".join(parts[: depth + 1])


def no_file_only_forwards(modules):
    for module in modules.values():
        entry = module.path.endswith(("__init__.py", "__main__.py"))
        if not entry and not module.defines - {"__all__"}:
            yield module.path, "defines nothing"


def no_package_touches_anothers_private_names(modules):
    """Syntax has no types, so an attribute is another's if only other packages define it."""
    owners = defaultdict(set)
    for module in modules.values():
        for name in module.defines:
            owners[name].add(module.package)
    for module in modules.values():
        for name in module.touches:
            if owners[name] and module.package not in owners[name]:
                yield module.path, name
    for module, name, _ in edges(modules):
        if any(map(is_private, name.split("."))):
            yield module.path, name


def no_two_files_share_a_name(modules):
    first = {}
    for module in modules.values():
        name = Path(module.path).name
        exempt = name == "__init__.py" or module.path in NAMED_ALIKE
        if not exempt and first.setdefault(name, module.path) != module.path:
            yield module.path, first[name]


def every_library_is_declared_and_on_windows_too(modules):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        x for extra, own in project["optional-dependencies"].items() if extra != "test" for x in own
    ]
    declared = {re.match(r"[\w-]+", x)[0] for x in project["dependencies"] + extras}
    for module in modules.values():
        for name in module.libraries - (sys.stdlib_module_names - NOT_ON_WINDOWS):
            if DISTRIBUTIONS.get(name, name.replace("_", "-")) not in declared:
                yield module.path, name


# Each rule, and files that break it.
BREACHES = {
    the_core_needs_few_libraries: [
        ("core/ops/new.py", "import scipy.special"),
        ("core/trace/new.py", "import regex"),
        ("core/tracking/new.py", "def f():\n    from transformers import AutoConfig"),
        ("core/scoring/new.py", "optional('sklearn', 'all')"),
    ],
    packages_import_only_earlier_ones: [
        ("core/ops/new.py", "from ..trace import Trace"),
        ("core/trace/new.py", "import stepdiv\nstepdiv.Gate()"),
        ("core/trace/new.py", "from stepdiv import metrics"),
        ("toolkit/files/new.py", "from stepdiv import vote"),
        ("report/new.py", "from stepdiv.estimators import Judge"),
        ("toolkit/other/new.py", ""),
        ("other/new.py", ""),
    ],
    the_core_is_used_only_by_what_it_publishes: [
        ("cli/new.py", "from stepdiv.core.tracking.tracker import Tracker"),
        ("cli/new.py", "from stepdiv.core import ops\nops.dispatch.choose"),
        ("cli/new.py", "import stepdiv.kernels"),
    ],
    no_file_only_forwards: [("cli/new.py", "from stepdiv import vote\n__all__ = ['vote']")],
    no_package_touches_anothers_private_names: [
        ("cli/new.py", "from stepdiv.toolkit.files.fields import _anything"),
        ("cli/new.py", "def f(folder):\n    folder._recorded = True"),
        ("cli/new.py", "def f(folder):\n    return getattr(folder, '_recorded')"),
    ],
    no_two_files_share_a_name: [("cli/tracker.py", "")],
    every_library_is_declared_and_on_windows_too: [
        ("cli/new.py", "import yaml"),
        ("cli/new.py", "import fcntl"),
    ],
}


@pytest.fixture(scope="module")
def modules():
    paths = {*(ROOT / "stepdiv").rglob("*.py"), *(ROOT / "stepdiv/kernels").glob("*.py")}
    found = (Module(x.relative_to(ROOT).as_posix(), x.read_text("utf-8")) for x in sorted(paths))
    return {module.name: module for module in found}


@pytest.mark.parametrize("rule", BREACHES)
def test_the_source_keeps_a_rule(rule, modules):
    assert "".join(f"{path}: {what}\n" for path, what in sorted(set(rule(modules)))) == ""


@pytest.mark.parametrize(
    ("rule", "path", "text"), [(rule, *each) for rule, own in BREACHES.items() for each in own]
)
def test_a_rule_notices_a_breach(rule, path, text, modules):
    added = Module(f"stepdiv/{path}", text)
    assert added.path in dict(rule(modules | {added.name: added}))
