"""
A results file as Markdown tables and, if a second path is given, as a plot.

    python bench/summary.py bench/results/NAME.json [plot.png]
"""

import itertools
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

PLOTTED = ("token_stats", "as hosts feed it", "divergences")
BACKWARD = tuple(f"{loss} and backward" for loss in ("token_stats", "divergences", "kl"))
KERNELS = (*PLOTTED, "Tracker.update", "kl", *BACKWARD)
LINEAR = ("linear_token_stats", "linear_logprobs", "linear_divergences")
DECODING_ROWS = (1, 8, 64)
LIMIT = "memory limit"


def table(headings: list[str], rows: list[list[Any]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _cases(results: dict[str, Any], **wanted: Any) -> list[dict[str, Any]]:
    return [case for case in results["cases"] if wanted.items() <= case.items()]


def _time(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return ""
    return f"{entry['us']:,.0f}" + (
        f" ({entry['host_us']:,.0f} host)" if "host_us" in entry else ""
    )


def _kernel(op: str, cases: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for case in cases for name in case["contenders"]))
    rows = []
    for case in cases:
        own = case["contenders"]
        size = [f"{case['width']:,}", case["rows"], case["dtype"]]
        ours = own.get(names[0])
        rate = ours and (ours.get("gb_per_s") or case["bytes"] / ours["us"] / 1e3)
        rows.append([*size, *(_time(own.get(n)) for n in names), f"{rate:.1f}" if rate else ""])
    for dtype in dict.fromkeys(case["dtype"] for case in cases):
        of_dtype = [case["contenders"] for case in cases if case["dtype"] == dtype]
        worst = [max(own.get(n, {}).get("error") or 0 for own in of_dtype) for n in names]
        rows.append(["worst error", "", dtype, *(f"{e:.0e}" if e else "" for e in worst), ""])
    return f"`{op}`, µs a call\n\n" + table(
        ["V", "rows", "dtype", *names, f"{names[0]}, GB/s"], rows
    )


def _decoding(results: dict[str, Any], op: str, dtype: str) -> list[dict[str, Any]]:
    cases = _cases(results, op=op, width=results.get("headline_width", 151_936), dtype=dtype)
    return [case for case in cases if case["rows"] in DECODING_ROWS]


def _mean_us(results: dict[str, Any], op: str, dtype: str) -> dict[str, float]:
    """Of the contenders that were timed at every batch size that any was."""
    owns = [case["contenders"] for case in _decoding(results, op, dtype)]
    names = [name for name in (owns[0] if owns else ()) if all(name in own for own in owns)]
    return {name: statistics.geometric_mean(own[name]["us"] for own in owns) for name in names}


def _ratios(results: dict[str, Any]) -> str:
    rows = []
    for op, dtype in itertools.product(KERNELS, ("fp32", "bf16")):
        means = _mean_us(results, op, dtype)
        batches = ", ".join(str(case["rows"]) for case in _decoding(results, op, dtype))
        ours = {name: us for name, us in means.items() if name.startswith("stepdiv")}
        theirs = {name: us for name, us in means.items() if name not in (*ours, LIMIT)}
        for name, us in ours.items():
            ratios = ", ".join(f"{peer} {slower / us:.2f}×" for peer, slower in theirs.items())
            share = f"{means[LIMIT] / us:.0%}" if LIMIT in means else ""
            rows.append([op, dtype, batches, name, f"{us:.0f}", share, ratios])
    headings = ["op", "dtype", "rows", "contender", "µs", "of the limit's rate", "the others take"]
    title = f"V = {results.get('headline_width', 151_936):,}, geometric means over the rows\n\n"
    return title + table(headings, rows) if rows else ""


def _linear(case: dict[str, Any]) -> str:
    rows, eager = [], case["contenders"].get("eager")
    for name, own in case["contenders"].items():
        shares = [
            f"{own[x] / eager[x]:.3f}" if eager and eager[x] > 0 else "" for x in ("us", "peak_mb")
        ]
        figures = f"{own['us'] / 1e3:,.1f}", f"{own['peak_mb']:,.0f}"
        rows.append([name, *figures, *shares, f"{own['error']:.0e}"])
    title = "`{op}` and backward: {rows:,} tokens, H = {hidden:,}, V = {width:,}, {dtype}\n\n"
    headings = ["", "ms", "MB beyond inputs and gradients", "of eager's time", "of its memory"]
    return title.format(**case) + table([*headings, "relative error"], rows)


def _generation(case: dict[str, Any]) -> str:
    rows = [
        [way, f"{own['tokens_per_s']:.1f}", f"{own['peak_mb']:.0f}"]
        for way, own in case["contenders"].items()
    ]
    title = f"{case['model']}, {case['rows']} rows, backend {case.get('backend', 'auto')}: "
    title += f"{case['share_in_stepdiv']:.2%} in stepdiv\n\n"
    return title + table(["", "tokens/s", "peak MB"], rows)


def _comparing(case: dict[str, Any]) -> str:
    ways = case["contenders"].items()
    rows = [[way, f"{own['us'] / 1e6:.2f}", f"{own['peak_mb']:,.0f}"] for way, own in ways]
    title = "`compare`: {model}, {rows:,} tokens, V = {width:,}\n\n".format(**case)
    return title + table(["", "seconds", "peak MB beyond the models"], rows)


def _growth(case: dict[str, Any]) -> str:
    sizes = case["contenders"].items()
    rows = [[size, f"{own['us'] / 1e6:.2f}", f"{own['peak_mb']:.0f}"] for size, own in sizes]
    return table(["growth", "seconds", "peak MB"], rows)


def _memory(case: dict[str, Any]) -> str:
    rows = [[size, f"{own['peak_mb']:.0f}"] for size, own in case["contenders"].items()]
    return table([f"one sequence, V = {case['width']:,}", "peak MB"], rows)


def _tiny_row(case: dict[str, Any]) -> str:
    calls = case["contenders"].items()
    rows = [[name, f"{own.get('host_us', own['us']):.1f}"] for name, own in calls]
    return table([f"one row of {case['width']}", "µs a call on the host"], rows)


def _left_out(results: dict[str, Any]) -> str:
    where = defaultdict(list)
    for case in results["cases"]:
        label = " ".join(str(case[x]) for x in ("op", "width", "rows", "dtype") if x in case)
        for name, reason in case.get("skipped", {}).items():
            where[name, reason].append(label)
    for test, reason in results.get("unfinished", {}).items():
        where["the whole case", reason].append(test)
    rows = [[name, reason, "; ".join(labels)] for (name, reason), labels in where.items()]
    return table(["skipped", "why", "where"], rows) if rows else ""


def as_markdown(results: dict[str, Any]) -> str:
    parts = [json.dumps(results["machine"])]
    for op in KERNELS:
        if cases := [case for case in _cases(results, op=op) if case["contenders"]]:
            parts.append(_kernel(op, cases))
    parts.append(_ratios(results))
    others = {"tiny row": _tiny_row, **dict.fromkeys(LINEAR, _linear), "generate": _generation}
    others |= {"compare": _comparing, "growth": _growth, "memory": _memory}
    parts += [show(case) for op, show in others.items() for case in _cases(results, op=op)]
    return "\n\n".join(filter(None, [*parts, _left_out(results)]))


def plot(results: dict[str, Any], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 3, figsize=(12, 2.9), layout="constrained")
    for axes, op in zip(panels, PLOTTED, strict=True):
        means = dict(sorted(_mean_us(results, op, "fp32").items(), key=lambda item: -item[1]))
        colours = ["#0072B2" if name.startswith("stepdiv") else "#AAAAAA" for name in means]
        axes.bar_label(axes.barh(list(means), list(means.values()), color=colours), fmt=" {:,.0f}")
        axes.set(title=op, xlabel="µs a call", xlim=(0, 1.2 * max(means.values())))
        axes.spines[["top", "right"]].set_visible(False)
    device = results["machine"]["device"]
    figure.suptitle(f"{device}; V = 151,936, float32, geometric mean over 1, 8 and 64 rows")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    recorded = json.loads(Path(sys.argv[1]).read_text())
    print(as_markdown(recorded))
    if len(sys.argv) > 2:
        plot(recorded, sys.argv[2])
