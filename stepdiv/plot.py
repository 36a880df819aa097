"""
The report's figures as matplotlib axes. This needs the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes. `confidence` is whatever
`confidence_of` takes, or its result, which saves cross-validating again for each figure.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from stepdiv import Comparison, Divergences
from stepdiv.core.trace import Trace, as_traces, departures, extra_measures, marked_step, palette
from stepdiv.core.trace.signals import added_columns
from stepdiv.report import comparison_charts, confidence_charts, split_charts, step_charts
from stepdiv.report.drawing import axes_of, draw
from stepdiv.toolkit.predict.confidence import Confidence
from stepdiv.toolkit.predict.evaluation.held_out import confidence_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "Confidence",
    "by_difficulty",
    "confidence_of",
    "divergence_matrix",
    "histogram",
    "kl_split",
    "reliability",
    "risk_coverage",
    "roc",
    "step_curves",
    "trajectories",
]


def _graded(traces: Iterable[Trace], confidence: Any) -> confidence_charts.Graded:
    listed = as_traces(traces)
    return confidence_charts.Graded(listed, confidence_of(listed, confidence))


def trajectories(
    traces: Iterable[Trace], column: str = "csd/js", *, ax: "Axes | None" = None
) -> "Axes":
    """
    The mean course of a step column in right and in wrong answers, with 95% bands.

    Traces that cannot be judged, such as those that were cut off, have a curve of their own.
    """
    return draw(step_charts.trajectories(as_traces(traces), column), ax)


def roc(traces: Iterable[Trace], confidence: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The ROC curve and its area with a 95% interval, beside those of length."""
    return draw(confidence_charts.roc(_graded(traces, confidence)), ax)


def reliability(
    traces: Iterable[Trace], confidence: Any = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The share right against the probability. Numbers given as `confidence` are taken as such."""
    listed = as_traces(traces)
    found = confidence_of(listed, confidence)
    if isinstance(confidence, list | tuple) or hasattr(confidence, "shape"):
        found = dataclasses.replace(found, is_probability=True)
    return draw(confidence_charts.reliability(confidence_charts.Graded(listed, found)), ax)


def risk_coverage(
    traces: Iterable[Trace], confidence: Any = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The share wrong among the most confident answers, against the share accepted."""
    return draw(confidence_charts.risk_coverage(_graded(traces, confidence)), ax)


def histogram(
    traces: Iterable[Trace], confidence: Any = None, *, ax: "Axes | None" = None
) -> "Axes":
    """How the confidence is spread, for each label."""
    listed = as_traces(traces)
    return draw(confidence_charts.histogram(listed, confidence_of(listed, confidence)), ax)


def by_difficulty(
    traces: Iterable[Trace],
    confidence: Any = None,
    *,
    by: str | None = None,
    show: Literal["auroc", "right", "confidence"] = "auroc",
    ax: "Axes | None" = None,
) -> "Axes":
    """
    The AUROC, the share right or the mean confidence, for each value of the meta column `by`.

    By default that is "difficulty" or "level", and for want of one the traces' length.
    """
    if show not in ("auroc", "right", "confidence"):
        raise ValueError(f'show must be "auroc", "right" or "confidence", got {show!r}')
    listed = as_traces(traces)
    split, found = split_charts.split_by(listed, by), confidence_of(listed, confidence)
    if show == "confidence":
        return draw(split_charts.mean_confidence(listed, found, split), ax)
    figure = split_charts.auroc if show == "auroc" else split_charts.accuracy
    return draw(figure(confidence_charts.Graded(listed, found), split), ax)


def kl_split(traces: Iterable[Trace], by: str = "position", *, ax: "Axes | None" = None) -> "Axes":
    """The mean KL of compared traces by "position", "token_class", "thinking" or a meta column."""
    return draw(comparison_charts.kl_split(Comparison(as_traces(traces)), by), ax)


def step_curves(
    trace: Trace, columns: str | Sequence[str] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """
    One trace's step columns, with the step of the highest entropy marked.

    By default they are "entropy", "csd/js", "sfc/js" and its extra statistics and confidences.
    A compared trace has "compare/kl" drawn instead, and the step where that is highest marked.
    """
    if not isinstance(trace, Trace):
        raise TypeError(f"trace must be one Trace, got {type(trace).__name__}")
    named = [columns] if isinstance(columns, str) else columns or ()
    if lacking := [name for name in named if not len(step_charts.curve(trace, name))]:
        raise ValueError(f"this trace has no value of {lacking[0]!r}")
    usual = ["entropy", "csd/js", "sfc/js"]
    usual = usual if "entropy" in trace.steps else ["logprob", "top_k_entropy", "csd/top_k/js"]
    usual = [departures.KL] if departures.is_compared(trace) else usual + added_columns([trace])
    ax = draw(step_charts.of_one_trace(trace, named or usual), ax)
    step, measure = marked_step(trace)
    if step is not None:
        ax.axvline(
            step,
            color=palette.SHADE,
            alpha=0.3,
            linewidth=12,
            zorder=0,
            label=f"highest {measure}",
        )
        ax.legend()
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    return ax


def _matrix_of(source: Trace | Divergences, measure: str, model: Any) -> Any:
    if isinstance(source, Divergences):
        values = getattr(source, measure).detach().cpu().numpy()
        if values.ndim != 2 or len(set(values.shape)) > 1 or not values.size:
            raise ValueError(f"the divergences must have shape [S, S], got {list(values.shape)}")
        return values
    if not isinstance(source, Trace):
        raise TypeError(f"source must be a Trace or Divergences, got {type(source).__name__}")
    if not source.n_steps:
        raise ValueError("this trace has no steps")
    if model is None:
        return step_charts.stored_matrix(source, measure)
    from stepdiv.report.divergence_matrix import recomputed

    return recomputed(model, source, measure)


def divergence_matrix(
    source: Trace | Divergences, measure: str = "js", *, model: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """
    Each step, as p, against each other step. `ax.images[-1].get_array()` has the numbers.

    Args:
        source: A trace, or what `pairwise_divergences` returned for [S, V] logits.
        measure: A field of `Divergences`, or with no `model` one of the trace's own.
        model: The trace's model, which is run over it once more. A trace does not keep its steps'
            distributions, so without this only the pairs of CSD and SFC are drawn.
        ax: Where to draw.
    """
    names = dict(step_charts.MEASURE_NAMES)
    if isinstance(source, Trace) and model is None:
        names |= {name: name for name in extra_measures(source)}
    if measure not in names:
        raise ValueError(f"measure must be one of {list(names)}, got {measure!r}")
    values, ax = _matrix_of(source, measure, model), axes_of(ax)
    colours: dict[str, Any] = {"cmap": "cividis", "vmin": 0}
    if measure == "entropy_diff":
        reach = np.max(abs(values), initial=1e-6, where=np.isfinite(values))
        colours = {"cmap": "PuOr", "vmin": -reach, "vmax": reach}
    image = ax.imshow(values, interpolation="nearest", **colours)
    ax.figure.colorbar(image, ax=ax, label=names[measure])
    ax.patch.set(hatch="///", edgecolor=palette.PENS["guide"].colour)
    partial = isinstance(source, Trace) and model is None and np.isnan(values).any()
    title = "Step against step" + "\n(hatched: not in the trace; pass model=)" * bool(partial)
    ax.set(title=title, xlabel="step, as q", ylabel="step, as p")
    ax.locator_params(integer=True, min_n_ticks=1)
    return ax
