"""Puts the figures, the traces, the style and the scripts into one HTML file."""

import base64
import dataclasses
import gzip
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from stepdiv import __version__
from stepdiv.core.trace import (
    Trace,
    as_traces,
    comparison,
    departures,
    extra_measures,
    palette,
    printable,
    replacing,
)
from stepdiv.report import comparison_charts, listing, step_charts
from stepdiv.report.chart import Chart, Series
from stepdiv.report.overview import overview
from stepdiv.report.split_charts import split_by
from stepdiv.toolkit.predict.confidence import Confidence
from stepdiv.toolkit.predict.evaluation.held_out import confidence_of, with_caveat_on_labels

_SCRIPTS = (
    *("dom", "numbers", "data", "state", "search", "query", "storage"),
    *("tip", "chart", "overview", "list", "controls", "verdicts", "curves", "steps", "detail"),
    *("place", "cursor", "hits", "history", "navigation", "keys", "main"),
)
_BLOCK = 32
"""Traces' details are compressed this many together, and unpacked only when one is opened."""
_NO_FIGURES: dict[str, Any] = {
    "headlines": [],
    "trajectories": {},
    "curves": [],
    "splits": [],
    "notes": [],
}


def _asset(name: str) -> str:
    return (resources.files("stepdiv.report") / "assets" / name).read_text("utf-8")


def _plain(value: Any) -> Any:
    if isinstance(value, Chart | Series):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return [float(f"{x:.7g}") if math.isfinite(x) else None for x in value.tolist()]


def _json(value: Any) -> str:
    """With no "<", so that no text can end the script element that holds it."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    return text.replace("<", "\\u003c")


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _blocks(traces: Sequence[Trace], confidence: Confidence | None) -> Iterator[str]:
    for start in range(0, len(traces), _BLOCK):
        some = enumerate(traces[start : start + _BLOCK], start)
        details = _json([listing.detail(trace, i, confidence) for i, trace in some])
        yield base64.b64encode(gzip.compress(_encoded(details), 6, mtime=0)).decode()


def _style() -> str:
    light = "".join(f"--{name}:{pen.colour};" for name, pen in palette.PENS.items())
    dark = "".join(f"--{name}:{pen.on_dark};" for name, pen in palette.PENS.items())
    colours = f":root{{{light}--shade:{palette.SHADE}}}"
    return f"{colours}@media (prefers-color-scheme:dark){{:root{{{dark}}}}}\n{_asset('page.css')}"


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _made_with(traces: Sequence[Trace]) -> str:
    def values(name: str) -> str:
        found = (t.settings[name] for t in traces if t.settings.get(name) is not None)
        return ", ".join(dict.fromkeys(map(str, found)))

    named = [
        f"{name}: {values(name)}"
        for name in ("model", "steps", "logits", "source", "top_k")
        if values(name)
    ]
    return printable(" · ".join(named))


def write_report(
    traces: Iterable[Trace],
    path: str | os.PathLike[str],
    *,
    confidence: Any = None,
    by: str | Sequence[str] | None = None,
    title: str = "stepdiv report",
) -> None:
    """
    Write a page that shows the traces and their figures, and needs no network.

    Args:
        traces: With or without labels. Those of `compare` are shown by their KL.
        path: An .html file. If writing fails, what was there is still there.
        confidence: As `stepdiv.plot.confidence_of` takes it.
        by: The meta columns to split by. By default "difficulty" or "level", or else the length.
        title: The page's heading. A browser keeps a reviewer's verdicts for this title and these
            traces, so another title makes another report.
    """
    listed, path = as_traces(traces), Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the output must be an .html file, got {path}")
    columns = [by] if isinstance(by, str) else list(by or ())
    compared = comparison_charts.overview(listed, columns)
    of_meta: list[str | None] = [x for x in columns if not (compared and x in comparison.SPLITS)]
    splits = [split_by(listed, column) for column in of_meta or [None]]
    with replacing(path) as file:
        judged, data = None, _NO_FIGURES
        # What two models are compared on may be plain text, which is neither right nor wrong.
        if not compared or confidence is not None or any(t.label is not None for t in listed):
            judged = with_caveat_on_labels(listed, confidence_of(listed, confidence))
            data = overview(listed, judged, splits)
        data = data | listing.columns(listed, judged) | listing.identities(listed, title)
        plain = (trace for trace in listed if not departures.is_compared(trace))
        held = {name.removeprefix("top_k/") for trace in plain for name in trace.csd}
        measures = step_charts.MEASURE_NAMES | {x: x for t in listed for x in extra_measures(t)}
        data |= {
            "comparison": compared,
            "isProbability": judged and judged.is_probability,
            "block": _BLOCK,
            "measures": {key: x for key, x in measures.items() if key in held},
            "tables": step_charts.TABLE_NAMES,
            "dashes": {name: pen.dashes for name, pen in palette.PENS.items()},
            "stepPens": palette.STEP_PENS,
            "darkestAt": palette.DARKEST_AT,
            "mostOpaque": palette.MOST_OPAQUE,
        }
        style, script = _style(), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
        parts = jinja2.Template(_asset("page.html"), autoescape=True).generate(
            title=printable(title),
            made_with=_made_with(listed),
            comparison=compared,
            account=judged and printable(judged.account),
            version=__version__,
            style=style,
            script=script,
            digest=_digest,
            data=_json(data),
            blocks=_blocks(listed, judged),
        )
        file.writelines(map(_encoded, parts))
