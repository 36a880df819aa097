"""
A results file as Markdown tables and, if a second path is given, as a plot.

    python bench/summary.py bench/results/NAME.json [plot.png]
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

KERNELS = ("token_stats", "Tracker.update", "divergences")
BACKWARD = tuple(f"{loss} and backward" for loss in ("token_stats", "divergences", "kl"))
DECODING_ROWS = (1, 8, 64)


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
        rows.append(
            [*size, *(_time(own.get(n)) for n in names), f"{own[names[0]]['gb_per_s']:.1f}"]
        )
    for dtype in dict.fromkeys(case["dtype"] for case in cases):
        of_dtype = [case["contenders"] for case in cases if case["dtype"] == dtype]
        worst = [max(own.get(n, {}).get("error") or 0 for own in of_dtype) for n in names]
        rows.append(["worst error", "", dtype, *(f"{e:.0e}" if e else "" for e in worst), ""])
    return f"`{op}`, µs a call\n\n" + table(
        ["V", "rows", "dtype", *names, f"{names[0]}, GB/s"], rows
    )


def _mean_us(results: dict[str, Any], op: str, dtype: str) -> dict[str, float]:
    cases = _cases(results, op=op, width=151_936, dtype=dtype)
    owns = [case["contenders"] for case in cases if case["rows"] in DECODING_ROWS]
    names = owns[0] if len(owns) == len(DECODING_ROWS) else ()
    return {name: statistics.geometric_mean(own[name]["us"] for own in owns) for name in names}


def _ratios(results: dict[str, Any]) -> str:
    rows = []
    for op in KERNELS + BACKWARD:
        for dtype in ("fp32", "bf16"):
            if means := _mean_us(results, op, dtype):
                (ours, us), *others = means.items()
                ratios = ", ".join(f"{name} {theirs / us:.2f}×" for name, theirs in others)
                rows.append([op, dtype, f"{ours} {us:.0f} µs", ratios])
    title = "V = 151,936, geometric mean over 1, 8 and 64 rows\n\n"
    return title + table(["op", "dtype", "time", "the others take"], rows)


def as_markdown(results: dict[str, Any]) -> str:
    parts = [json.dumps(results["machine"])]
    parts += [_kernel(op, cases) for op in KERNELS + BACKWARD if (cases := _cases(results, op=op))]
    parts.append(_ratios(results))
    for case in _cases(results, op="generate"):
        rows = [
            [way, f"{own['tokens_per_s']:.1f}", f"{own['peak_mb']:.0f}"]
            for way, own in case["contenders"].items()
        ]
        title = f"{case['model']}, {case['rows']} rows: {case['share_in_stepdiv']:.2%} in stepdiv"
        parts += [title, table(["", "tokens/s", "peak MB"], rows)]
    for case in _cases(results, op="growth"):
        sizes = case["contenders"].items()
        rows = [[size, f"{own['us'] / 1e6:.2f}", f"{own['peak_mb']:.0f}"] for size, own in sizes]
        parts.append(table(["growth", "seconds", "peak MB"], rows))
    return "\n\n".join(parts)


def plot(results: dict[str, Any], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 3, figsize=(12, 2.9), layout="constrained")
    for axes, op in zip(panels, KERNELS, strict=True):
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
