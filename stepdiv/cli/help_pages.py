"""`--help` as plain text under headings. typer's own tables cut long names short."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

# click's context and formatter are typed as Any, since newer typers keep their own copy private.


def _write_sections(formatter: Any, rows: Iterable[tuple[str, tuple[str, str] | None]]) -> None:
    sections = defaultdict[str, list[tuple[str, str]]](list)
    for heading, row in rows:
        if row:
            sections[heading].append(row)
    for heading, listed in sections.items():
        with formatter.section(heading):
            formatter.write_dl(listed, col_max=24)


def _heading(item: object, otherwise: str) -> str:
    panel = getattr(item, "rich_help_panel", None)
    return panel if isinstance(panel, str) else otherwise


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = (
            (_heading(each, f"{each.param_type_name.title()}s"), each.get_help_record(ctx))
            for each in self.get_params(ctx)
        )
        _write_sections(formatter, rows)


class Group(TyperGroup):
    """Each command is listed with the first paragraph of its docstring, which is never cut."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = (
            (_heading(command, "Commands"), (name, (command.help or "").split("\n\n")[0]))
            for name, command in self.commands.items()
        )
        _write_sections(formatter, rows)
