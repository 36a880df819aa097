"""
Every call, command line and op of release 0.1.0 is still accepted.

`surface.json` is what `calls`, `commands` and `ops` below gave for that release, less the methods
that scikit-learn generates. A later release adds its own names, and changes one only with an
upgrade step in CHANGELOG.md.
"""

import importlib
import inspect
import json
import pkgutil
import sys
import typing
from pathlib import Path

import pytest
import torch
import typer
import vllm_stand_in

import stepdiv

MODULES = [
    "stepdiv",
    *(f"stepdiv.{m}" for m in ("estimators", "metrics", "plot", "report", "vllm")),
]
REQUIRED, UNSTATED = "required", "unstated"


def parameters(function):
    """The parameters that may be given by position, and the default of each parameter."""
    places, defaults = [], {}
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            defaults = dict.fromkeys(options.__annotations__, UNSTATED) | defaults
        elif each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            defaults["**" if each.kind is each.VAR_KEYWORD else "*"] = UNSTATED
        elif name != "self":
            places += [name] * (each.kind is not each.KEYWORD_ONLY)
            plain = isinstance(each.default, str | int | float | tuple | None)
            stated = repr(each.default) if plain else UNSTATED
            defaults[name] = REQUIRED if each.default is each.empty else stated
    return {"places": places, "defaults": defaults}


def calls():
    """Each public name, with its parameters if it can be called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found[path := f"{module.__name__}.{name}"] = value = getattr(module, name)
            for base in getattr(value, "__mro__", ()):
                if base.__module__.startswith("stepdiv"):
                    own = [n for n in vars(base) if n == "__call__" or not n.startswith("_")]
                    found |= {f"{path}.{n}": getattr(value, n, None) for n in own}
    return {
        path: parameters(x) if callable(x) and x.__module__.startswith("stepdiv") else None
        for path, x in found.items()
    }


def commands(command, path="stepdiv"):
    """Each command's arguments and flags, in the form of `parameters`."""
    if hasattr(command, "commands"):
        below = (commands(each, f"{path} {name}") for name, each in command.commands.items())
        return {name: found for each in below for name, found in each.items()}
    places, defaults = [], {}
    for each in command.params:
        spellings = [*each.opts, *each.secondary_opts]
        if each.param_type_name == "argument":
            places += (spellings := [f"argument {len(places) + 1}"])
        default = REQUIRED if each.required else repr(getattr(each.default, "value", each.default))
        defaults |= dict.fromkeys(spellings, default)
        if each.required and len(spellings) > 1:  # any one spelling will do
            defaults |= {name: f"{REQUIRED}: {' '.join(spellings)}" for name in spellings}
    return {path: {"places": places, "defaults": defaults}}


def ops():
    return sorted(str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("stepdiv::"))


def breaks(old, new):
    """How a call that `old` took would now be refused, or would mean something else."""
    if new["places"][: len(old["places"])] != old["places"]:
        yield f"it took {old['places']} by position, and takes {new['places']}"
    for name, was in old["defaults"].items():
        now = new["defaults"].get(name, new["defaults"].get("**"))
        if now is None:
            yield from [f"{name} is gone"] * (name != "**")  # its options may be spelled out now
        elif not was.startswith(REQUIRED) and (
            now.startswith(REQUIRED) or (now != was and UNSTATED not in (now, was))
        ):
            yield f"the default of {name} was {was}, and is {now}"
    for name, now in new["defaults"].items():
        if now.startswith(REQUIRED) and not {name, *now.split()[1:]} & old["defaults"].keys():
            yield f"{name} is new and required"


@pytest.fixture(scope="module")
def released():
    return json.loads(Path(__file__).with_name("surface.json").read_text())


def test_every_name_takes_what_it_took(released):
    faults = []
    for path, old in released["calls"].items():
        owner, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(owner)
        if not hasattr(owner, name) and name not in getattr(owner, "__annotations__", ()):
            faults.append(f"{path} is gone")
        elif old:
            faults += [f"{path}: {why}" for why in breaks(old, parameters(getattr(owner, name)))]
    assert faults == []


def test_every_command_takes_what_it_took(released):
    from stepdiv.cli.app import app

    now = commands(typer.main.get_command(app))
    assert released["commands"].keys() <= now.keys()
    old = released["commands"].items()
    assert [f"{path}: {why}" for path, each in old for why in breaks(each, now[path])] == []


def test_every_op_takes_and_gives_what_it_did(released):
    now = [*map(torch._C.parse_schema, ops())]
    old = map(torch._C.parse_schema, released["ops"])
    assert [str(x) for x in old if not any(y.is_backward_compatible_with(x) for y in now)] == []


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        (lambda a, b=1, new=0, *, c=2, more=0: 0, None),
        (lambda a, new=0, b=1, *, c=2: 0, "by position"),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, b=3, *, c=2: 0, "the default of b"),
        (lambda a, b=1, *, c: 0, "the default of c"),
        (lambda a, b=1, *, c=2, new: 0, "new is new and required"),
    ],
)
def test_only_an_addition_passes(changed, why):
    found = list(breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(changed)))
    assert [why in each for each in found] == [True] * bool(why)


def test_a_users_own_vllm_extension_still_inherits_from_ours(monkeypatch):
    vllm_stand_in.install(monkeypatch)
    old = "stepdiv.hosts.vllm_worker"
    monkeypatch.setitem(sys.modules, old, None)  # so that it is forgotten with the stand-in
    del sys.modules[old]
    from stepdiv.hosts.vllm_worker import Extension

    class Mine(Extension):
        model_runner = None

    # vLLM imports the module that a name gives, and takes the class from it.
    ours = stepdiv.vllm.engine_arguments()
    assert pkgutil.resolve_name(f"{old}:Extension") is Extension
    assert pkgutil.resolve_name(ours["worker_extension_cls"]) is Extension
    assert pkgutil.resolve_name(f"{old}:Processor") is pkgutil.resolve_name(
        *ours["logits_processors"]
    )
    assert Mine().stepdiv_collect([]) is None
