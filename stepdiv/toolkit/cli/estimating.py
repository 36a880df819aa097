"""`stepdiv estimate`: adds confidence estimators' columns to a run's traces."""

from pathlib import Path
from typing import Annotated

from typer import Option

import stepdiv
from stepdiv.toolkit.cli import asking
from stepdiv.toolkit.cli.terminal import Json, note, print_json
from stepdiv.toolkit.cli.viewing import RunPath


def estimate(
    run: RunPath,
    model: asking.Model,
    output: Annotated[Path, Option("--output", "-o", help="A .safetensors file for the traces.")],
    estimator: asking.Names = None,
    train: Annotated[
        str | None,
        Option(help="Labelled responses to other problems, for the heads to learn from."),
    ] = None,
    samples: asking.Samples = 20,
    max_new_tokens: asking.MaxNewTokens = 256,
    json: Json = False,
    url: asking.Url = None,
    judge: asking.JudgeName = None,
    judge_url: asking.JudgeUrl = None,
    reward_model: asking.RewardName = None,
    batch_size: asking.BatchSize = 16,
    device: asking.Device = None,
    dtype: asking.Dtype = "auto",
) -> None:
    """Add a judge's or another estimator's confidences to traces, for fit and evaluate."""
    usual = [] if judge or reward_model else ["p_true"]
    cast = asking.Cast(dict(locals()), usual, output.with_suffix(".cache.sqlite"))
    from stepdiv.toolkit.evaluation.studies import training
    from stepdiv.toolkit.evaluation.studies.sources import read_examples

    if output.suffix != ".safetensors" or not output.parent.is_dir():
        raise ValueError(f"-o must name a .safetensors file in a folder that exists, got {output}")
    traces = stepdiv.load(run)
    if not train:
        cast.refuse(asking.TRAINED, "has to be trained; give labelled responses with --train")
    with cast.showing_progress():
        if train:
            examples, faults = read_examples(train, None, lambda: cast.model)
            for fault in faults:
                note(f"skipped {fault}")
            asked = {repr(stepdiv.estimators.Case.from_trace(trace).context) for trace in traces}
            if shared := asked & {example.problem for example in examples}:
                raise ValueError(
                    f"{train} and {run} share {len(shared)} problems, such as {min(shared):.60}; "
                    "a head would have seen their labels"
                )
        for each in cast.estimators():
            if each.name in asking.TRAINED:
                training.train(each, examples)
            each.add_to(traces)
    stepdiv.save(traces, output)
    if json:
        print_json({"traces": len(traces), "estimators": cast.names, "missing": cast.missing()})
    note(f"wrote {len(traces)} traces to {output}, with {', '.join(cast.names)}")
