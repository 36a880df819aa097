"""A trace as plain text."""

import math
import re
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.trace import departures
from stepdiv.core.trace.doubts import doubtful_span
from stepdiv.core.trace.spans import overlapping

if TYPE_CHECKING:
    from stepdiv.core.trace.trace import Columns, Trace


class Heading(str):
    """A column's heading, which knows what a legend says of it."""

    meaning = ""

    def meant_as(self, meaning: str) -> "Heading":
        self.meaning = meaning
        return self


_ENTROPY = Heading("entropy").meant_as("how unsure the model was of a token, on average, in nats")
_LOGPROB = Heading("logprob").meant_as("the tokens' mean log-probability; 0 is certain")

SHOWN = {
    "entropy": _ENTROPY,
    "self_certainty": Heading("certainty").meant_as("self-certainty; higher is surer"),
    "csd/js": Heading("JS next").meant_as("divergence from the next step, from 0 to 0.693"),
    "sfc/js": Heading("JS last").meant_as("divergence from the last step, from 0 to 0.693"),
    "top_k_entropy": Heading("top-k H").meant_as(
        "entropy of the server's top k; higher is less sure"
    ),
    "csd/top_k/js": Heading("top-k JS").meant_as(
        "divergence of those from the next step's, from 0 to 0.693"
    ),
}
"""The columns of `Trace.to_dict` that are printed, and their headings."""

SHOWN_IF_COMPARED = {
    departures.KL: Heading("KL").meant_as("how far the other model departs, in nats; 0 is alike"),
    departures.SAME_TOP: Heading("same top").meant_as(
        "the share of tokens where both find the same one likeliest"
    ),
    "entropy": _ENTROPY,
}
"""Divergences between steps are left out, where they would pass for those between the models."""

STEP_CONFIDENCE = "confidence/"
"""Step columns whose names begin so are probabilities, and are shown wherever a trace has them."""

# Control codes, the codes that reorder the text around them, and halves of surrogate pairs.
_ACTIVE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def spelled_out(text: str) -> str:
    """With escapes for the characters that a screen would act on, other than tabs and line ends."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """One line, with control characters spelled out so that a terminal does not act on them."""
    return spelled_out(" ".join(text.split()))


def step_confidences(trace: "Trace") -> "Columns":
    named = {name: x for name, x in trace.steps.items() if name.startswith(STEP_CONFIDENCE)}
    return {name: x for name, x in named.items() if np.ndim(x) == 1}


def extra_measures(trace: "Trace") -> list[str]:
    """The names of its divergences beyond the built-in ones."""
    plain = (name for name, values in trace.csd.items() if "/" not in name and np.ndim(values) == 1)
    return [name for name in plain if name not in MEASURES]


def shown_columns(trace: "Trace") -> dict[Heading, NDArray[np.float32]]:
    """The numbers that stand beside a trace's steps, by heading."""
    columns = trace.to_dict()
    extra = [name for name in trace.settings.get("extra_stats", ()) if name in columns]
    usual = SHOWN_IF_COMPARED if departures.is_compared(trace) else SHOWN
    headings = {n: Heading(n).meant_as(x.meaning) if x in extra else x for n, x in usual.items()}
    shown = {heading: columns[name] for name, heading in headings.items() if name in columns}
    if "entropy" not in columns and "logprob" in columns:
        shown = {_LOGPROB: columns["logprob"]} | shown
    shown |= {Heading(x).meant_as("the mean of your own statistic"): columns[x] for x in extra}
    for name in extra_measures(trace):
        heading = Heading(f"{name} next").meant_as("your own divergence from the next step")
        shown[heading] = columns[f"csd/{name}"]
    for name, values in step_confidences(trace).items():
        heading = Heading(name.removeprefix(STEP_CONFIDENCE))
        shown[heading.meant_as("a confidence in the step; higher is surer")] = values
    return shown


def uncertainty(table: "Columns") -> tuple[str, Any]:
    """The best measure that these tokens or steps have: its name in words, and its values."""
    for name, words in (("entropy", "entropy"), ("top_k_entropy", "top-k entropy")):
        if name in table:
            return words, table[name]
    return "surprisal", -np.asarray(table.get("logprob", ()))


def shakiest_step(trace: "Trace") -> int | None:
    """The first broken or unknown step, or else the most uncertain. None with under two."""
    values = uncertainty(trace.steps)[1]
    return int(np.argmax(values)) if len(values) > 1 else None


def shading(trace: "Trace", table: "Columns") -> tuple[str, Any]:
    """What its tokens or its steps are shaded and marked by: the name in words, and the values."""
    return ("KL", table[departures.KL]) if departures.is_compared(trace) else uncertainty(table)


def marked_step(trace: "Trace") -> tuple[int | None, str]:
    """As `shakiest_step`, but by the KL in a comparison; and the name of the measure."""
    measure, values = shading(trace, trace.steps)
    return int(np.argmax(values)) if len(values) > 1 else None, measure


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def number_under(heading: str, value: float) -> str:
    """A value of `shown_columns`. A KL may be tiny, and where it is NaN that is news."""
    is_kl = heading in (SHOWN_IF_COMPARED[departures.KL], departures.KL)
    return departures.kl_text(value) if is_kl else number(value)


def shortened(text: str, width: int) -> str:
    line = printable(text)
    return line if len(line) <= width else line[: width - 1] + "…"


def _counted(n: int, noun: str) -> str:
    return f"{n} {noun}{'s' * (n != 1)}"


def facts(trace: "Trace") -> str:
    found = [_counted(trace.n_tokens, "token"), _counted(trace.n_steps, "step")]
    names = ["finish_reason", "group", "answer", "label"]
    if departures.is_compared(trace):
        found.append(departures.figures_in_words(trace))
        if trace.label is None:  # the text may answer nothing
            names.remove("answer")
    for name in names:
        if (value := getattr(trace, name)) is not None:
            found.append(f"{name}={value!r}")
    found += ["broken"] * trace.broken + ["SFC missing"] * trace.sfc_missing
    return ", ".join(found)


def _weakest_point(trace: "Trace") -> str:
    has_tokens = trace.tokens.keys() >= {"text", "logprob", "included", "step"}
    if not has_tokens or (span := doubtful_span(trace)[0]) is None:
        return ""
    step = trace.tokens["step"][overlapping(trace, span.start, span.end)][0]
    place = f"'{shortened(span.text, 40)}' in step {step}"
    if math.isnan(span.probability):
        return f" The probability of {place} is unknown."
    percent = f"{span.probability:.0%}".replace("100%", "over 99%")
    percent = "under 1%" if span.probability < 0.01 else percent
    return f" The model was least sure of {place}, with a probability of {percent}."


def verdict(trace: "Trace") -> str:
    """What the numbers come to, as far as that can be said with nothing fitted."""
    if departures.is_compared(trace):
        step = marked_step(trace)[0] or 0
        if np.isnan(kl := trace.steps[departures.KL][step]):
            return f"The models could not be compared in step {step}."
        return f"The models differ most in step {step}." if kl > 0 else "The models do not differ."
    if trace.broken:
        return "Some of its logits were broken, so it cannot be judged."
    if trace.cut_off:
        return "It was cut off, so it cannot be judged."
    grade = {True: ", which is right", False: ", which is wrong", None: ""}[trace.label]
    if trace.answer is None:
        return f"It states no answer.{_weakest_point(trace)}"
    return f"It answers {shortened(str(trace.answer), 40)}{grade}.{_weakest_point(trace)}"


def one_line(trace: "Trace") -> str:
    return f'<Trace: {facts(trace)}, "{shortened(trace.text, 40)}">'


def flat_summary(trace: "Trace") -> dict[str, str | int | float | bool]:
    values: dict[str, Any] = {"tokens": trace.n_tokens, "steps": trace.n_steps}
    names = ("finish_reason", "cut_off", "broken", "group", "sample", "answer", "label")
    values |= {name: getattr(trace, name) for name in names}
    values["model"] = trace.settings.get("model")
    for name in ("logprob", "entropy", "self_certainty", "top_k_entropy"):
        column = trace.tokens[name][trace.tokens["included"]] if name in trace.tokens else []
        if len(column) and not trace.broken and not np.isnan(column).all():
            values[f"mean_{name}"] = np.nanmean(column, dtype=np.float64)
            if name == "logprob":
                values["min_logprob"] = np.nanmin(column)
    if departures.is_compared(trace):
        compared = departures.comparison_of(trace)
        values |= {"mean_kl": compared.kl, "same_top": compared.same_top}
    values["shakiest_step"] = shakiest_step(trace)
    flat: dict[str, str | int | float | bool] = {}
    for name, value in values.items():
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float):
            flat |= {name: value} if math.isfinite(value) else {}
        elif isinstance(value, int) and abs(value) < 2**63:
            flat[name] = value
        elif value is not None:
            flat[name] = spelled_out(str(value))
    return flat


def step_table(trace: "Trace") -> str:
    columns = shown_columns(trace)
    rows = [["step", *(shortened(heading, 9) for heading in columns), "text"]]
    for i, text in enumerate(trace.steps.get("text", ())):
        numbers = (number_under(heading, x[i]) for heading, x in columns.items())
        rows.append([str(i), *numbers, shortened(text, 54)])
        if departures.is_compared(trace):
            rows.append(["", f"  {departures.highest_tokens(trace, i)}"])
    lines = [f"{row[0]:>4}{''.join(f'{x:>10}' for x in row[1:-1])}  {row[-1]}" for row in rows]
    lines += ["", *textwrap.wrap(f"Verdict: {verdict(trace)}", 100), ""]
    lines += [f"{shortened(heading, 9):>9}: {heading.meaning}" for heading in columns]
    if departures.is_compared(trace):
        lines.append("Under each step: tokens of high KL -> the other model's likeliest token.")
    return "\n".join([f"Trace: {facts(trace)}", *lines]).rstrip()
