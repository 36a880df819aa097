"""`stepdiv estimate`: adds confidence estimators' columns to a run's traces."""

from pathlib import Path
from typing import Annotated

from typer import Option

import stepdiv
from stepdiv.cli.estimator_options import TRAINED, EstimatorLoader, EstimatorOptions
from stepdiv.cli.option_groups import with_option_groups
from stepdiv.cli.outputs import check_traces_output
from stepdiv.cli.terminal import Json, note, print_json
from stepdiv.cli.trace_commands import RunPath


@with_option_groups
def estimate(
    run: RunPath,
    options: EstimatorOptions,
    output: Annotated[Path, Option("--output", "-o", help="A .safetensors file for the traces.")],
    train: Annotated[
        str | None,
        Option(help="Labelled responses to other problems, for the heads to learn from."),
    ] = None,
    json: Json = False,
) -> None:
    """Add an estimator's confidences to traces, such as a judge's."""
    check_traces_output(output, run, train)
    defaults = [] if options.judge or options.reward_model else ["p_true"]
    loader = EstimatorLoader(options, defaults, output.with_suffix(".cache.sqlite"))
    from stepdiv.estimators.studies import head_training
    from stepdiv.estimators.studies.example_files import read_examples

    traces = stepdiv.load(run)
    if not train:
        loader.refuse(TRAINED, "has to be trained; give labelled responses with --train")
    with loader.progress:
        if train:
            examples, faults = read_examples(train, None, lambda: loader.model)
            for fault in faults:
                note(f"skipped {fault}")
            asked = {repr(stepdiv.estimators.Case.from_trace(trace).context) for trace in traces}
            if shared := asked & {example.problem for example in examples}:
                raise ValueError(
                    f"{train} and {run} share {len(shared)} problems, such as {min(shared):.60}; "
                    "a head would have seen their labels"
                )
        for each in loader.estimators():
            if each.name in TRAINED:
                head_training.train(each, examples)
            each.add_to(traces)
    stepdiv.save(traces, output)
    if json:
        print_json({"traces": len(traces), "estimators": loader.names, "missing": loader.missing()})
    note(f"wrote {len(traces)} traces to {output}, with {', '.join(loader.names)}")
