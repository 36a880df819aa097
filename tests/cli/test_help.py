"""`--help`, as a terminal of 80 columns shows it."""

import re

import pytest
import typer
from typer.testing import CliRunner

from stepdiv.cli.app import app

ROOT = typer.main.get_command(app)
COMMANDS = ROOT.commands | {
    f"study {name}": x for name, x in ROOT.commands["study"].commands.items()
}


def help_of(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"], env={"COLUMNS": "80"})
    assert result.exit_code == 0
    return result.output


def test_the_commands_are_grouped_in_the_order_of_use():
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", help_of(""), re.M)
    listed = {heading: re.findall(r"^  (\w+)", rows, re.M) for heading, rows in sections[1:]}
    assert [names[0] for names in listed.values()] == [
        *("demo", "generate", "show", "compare", "evaluate", "estimate")
    ]
    assert listed["Try other methods"] == ["estimate", "study"]
    assert sorted(name for names in listed.values() for name in names) == sorted(ROOT.commands)


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_is_cut_short(name):
    text = help_of(name)
    options = (x for x in COMMANDS[name].params if x.param_type_name == "option")
    assert {flag for x in options for flag in x.opts + x.secondary_opts} <= {
        *re.findall(r"-[\w-]+", text)
    }
    assert max(map(len, text.splitlines())) <= 80


def test_options_keep_their_headings():
    assert re.search(r"^Server:\n  --base-url", help_of("generate"), re.M)
