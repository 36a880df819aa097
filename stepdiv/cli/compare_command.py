"""`stepdiv compare`: ranks models by how far they depart from one."""

import functools
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stepdiv import Comparison
from stepdiv.cli import run_commands as shared
from stepdiv.cli.terminal import Json, fail, note, out, print_json, print_table, progress
from stepdiv.core.trace import comparison, printable, shortened
from stepdiv.hosts.model_names import check_name
from stepdiv.hosts.placement import computes_on_cpu
from stepdiv.toolkit.runs.ranks import connected
from stepdiv.toolkit.runs.resume import CHECKSUM, add_checksums
from stepdiv.toolkit.runs.run_loop import RunLoop

_MODELS = "a name on the Hub, a folder, an adapter or a GGUF file"
_LEGEND = """\
over the one above: the gap in mean KL, with its paired interval
               99%: that percentile of the tokens' KL
          same top: the share of tokens where both models find the same one likeliest
               ppl: the model's perplexity"""


def _figure(value: float, low: float, high: float, sign: str = "") -> str:
    return f"{value:{sign}.3g} ({comparison.interval_in_words(low, high)})"


def _result(name: str, run: Path, compared: Comparison, above: Comparison | None) -> dict[str, Any]:
    gap = None if above is None else compared.minus(above)._asdict()
    steps = [step._asdict() for step in compared.worst_steps]
    named = {"model": name, "run": str(run), **compared.summary()}
    return named | {"kl_above_previous": gap, "worst_steps": steps}


def _print_ranking(first: str, results: Sequence[dict[str, Any]]) -> None:
    rows = []
    for result in results:
        gap = result["kl_above_previous"]
        rows.append(
            [
                Path(result["run"]).name,
                _figure(result["kl"], *result["kl_interval"]),
                _figure(**gap, sign="+") if gap else None,
                f"{result['kl_percentiles'][99]:.3g}",
                f"{result['same_top']:.1%}",
                f"{result['other_perplexity']:.4g}",
            ]
        )
    best = results[0]
    title = f"Against {first} (perplexity {best['perplexity']:.4g}), on {best['tokens']:,} tokens"
    out.print(printable(title))
    headings = ["model", "mean KL (95%)", "over the one above", "99%", "same top", "ppl"]
    print_table(headings, rows)
    out.print(_LEGEND, end="\n\n")


def _print_departures(result: dict[str, Any]) -> None:
    out.print(printable(f"Where {Path(result['run']).name} departs:"))
    for by, parts in result["splits"].items():
        if len(parts) > 1 or by not in comparison.SPLITS:
            rows = [
                [
                    x["name"],
                    x["tokens"],
                    _figure(x["kl"], *x["kl_interval"]),
                    f"{x['same_top']:.1%}",
                ]
                for x in parts
            ]
            print_table([by.replace("_", " "), "tokens", "mean KL (95%)", "same top"], rows)
    steps = [
        [x["kl"], x["trace"], x["step"], shortened(x["text"], 110)] for x in result["worst_steps"]
    ]
    print_table(["KL", "trace", "step", "text"], steps)
    command = f"stepdiv report {shlex.quote(result['run'])}"
    out.print(printable(f"To see each token: {command}"), soft_wrap=True)


def compare(
    file: Annotated[
        str, Argument(help="Plain text, a file of problems and responses, a data set, or a run.")
    ],
    model: Annotated[str, Option(help=f"The model to measure from: {_MODELS}.")],
    other: Annotated[list[str], Option(help="A model to compare with it. Repeat it for several.")],
    output: Annotated[
        Path,
        Option("--output", "-o", help="A folder for the reference and the runs, or to resume."),
    ],
    by: Annotated[list[str] | None, Option(help="Also split the KL by this column.")] = None,
    max_kl: Annotated[float | None, Option(min=0, help="Fail if a mean KL is over this.")] = None,
    window: Annotated[int, Option(min=4, help="How many tokens of plain text share a pass.")] = 512,
    batch_size: Annotated[int | None, Option(min=1, help="By default 8, or 1 on a CPU.")] = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = None,
    dtype: shared.Dtype = "auto",
    json: Json = False,
    limit: shared.Limit = None,
    split: shared.Split = None,
    question_column: shared.Column = None,
    response_column: shared.Column = None,
    answer_column: shared.Column = None,
    id_column: shared.Column = None,
    system: shared.System = None,
    template_arg: shared.TemplateArg = None,
    steps: shared.Steps = "line",
    token_class: shared.TokenClass = None,
    exclude: shared.Exclude = None,
    thinking: shared.Thinking = None,
) -> None:
    """
    Rank other models by how far they depart from one, and say where.

    The KL is always split by position, by numbers against the rest, and by thinking against answer.
    In plain text, a token has at least half a window before it, unless it is in the first window.
    A text that one model cannot read is left out for all. The first model's run is named `first`.
    """
    from stepdiv.hosts.loading import load_tokenizer
    from stepdiv.toolkit.files.compared_texts import read_compared_texts
    from stepdiv.toolkit.runs.comparing import fill_runs, ranked, run_names

    options = shared.RunOptions(
        file,
        model,
        output,
        device,
        device_map,
        dtype,
        system=system,
        template_arg=template_arg,
        steps=steps,
        token_class=token_class,
        exclude=exclude,
        thinking=thinking,
    )
    config, bar = options.config(), progress()
    for name in (model, *other):
        check_name(name)
    tokenizer = load_tokenizer(model)
    columns = {"question": question_column, "response": response_column}
    columns |= {"answer": answer_column, "id": id_column}
    read = functools.cache(
        functools.partial(read_compared_texts, file, columns, tokenizer, window=window, split=split)
    )
    problems = read(limit=limit).problems
    known = sorted({*comparison.SPLITS}.union(*(problem.meta for problem in problems)))
    if unknown := [name for name in by or () if name not in known]:
        raise ValueError(f"--by takes one of {known}, got {unknown[0]!r}")
    size = batch_size or (1 if computes_on_cpu(config.device, config.device_map) else 8)

    with connected() as ranks, ExitStack() as shown:
        if ranks.rank == 0 and any(name.lower().endswith(".gguf") for name in (model, *other)):
            note("a GGUF file's weights are dequantised, and then used in transformers")

        def advance(done: int, total: int) -> None:
            bar.update(bar.task_ids[-1], completed=done, total=total, visible=True)
            if ranks.rank == 0 and not bar.live.is_started:
                shown.enter_context(bar)

        def starting(name: str) -> None:
            bar.add_task(printable(Path(name).name), visible=False)

        loop = RunLoop(config, size, ranks, note, advance)
        with shared.resumable(output, ranks):
            skipped = fill_runs(loop, tokenizer, other, output, read, limit, starting)
    if ranks.rank:
        return

    add_checksums(problems)
    names = {output / run: name for name, run in run_names(other, output).items()}
    results, above = [], None
    for run, compared in ranked(names, {problem.meta[CHECKSUM] for problem in problems}):
        results.append(result := _result(names[run], run, compared, above))
        splits = dict.fromkeys([*comparison.SPLITS, *(by or ())])
        result["splits"] = {x: [part._asdict() for part in compared.split(x)] for x in splits}
        above = compared
    if json:
        print_json({"model": model, "others": results, "skipped": skipped})
    else:
        _print_ranking(model, results)
        _print_departures(results[-1])
    if skipped:
        note(f"every figure leaves out the {len(skipped)} texts that some model could not read")
    for result in results:
        if result["broken"]:
            note(f"{result['model']}: the logits of {result['broken']:,} tokens are broken")
    if over := [x for x in results if max_kl is not None and not x["kl"] <= max_kl]:
        fail(
            "; ".join(f"{x['model']} has a mean KL of {x['kl']:.4g}" for x in over)
            + f", over --max-kl {max_kl:g}"
        )
