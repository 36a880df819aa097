"""`stepdiv serve`: vLLM's own server, with a trace in each reply that asks for one."""

import copy
import functools
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Context, Option

import stepdiv
from stepdiv.cli.run_commands import (
    ConfidenceK,
    Exclude,
    Steps,
    Thinking,
    TokenClass,
    json_or_text,
    token_classes,
)
from stepdiv.cli.terminal import as_plain
from stepdiv.core.trace import Trace, usable
from stepdiv.hosts import Middleware, TracedEngine, as_json, check_config, worker_settings

_READABLE = ("text", "thinking", "entropy", "self_certainty", "logprob", "csd/js", "sfc/js")
_NEEDS_ONE_PROCESS = ("grpc", "headless", "data_parallel_external_lb", "data_parallel_hybrid_lb")


def describe(classifier: Any, trace: Trace) -> dict[str, Any]:
    """What a choice gets: its trace, its steps in plain JSON, and the classifier's verdict."""
    columns = trace.to_dict()
    found = as_json(trace) | {"steps": {x: columns[x] for x in _READABLE if x in columns}}
    if hasattr(classifier, "predict_proba"):
        found["probability"] = classifier.predict_proba([trace])[0, 1] if usable(trace) else None
    if isinstance(classifier, stepdiv.Gate):
        try:
            found["accepted"] = classifier.predict([trace])[0]
        except ValueError:  # a grammar has changed its logits, so the bound does not hold
            found["accepted"] = False
    return as_plain(found)


def check_classifier(classifier: Any, tracker: stepdiv.Tracker, file: Path) -> None:
    """Judges a made-up trace, so that what would fail on every request fails now."""
    for token in range(3):
        tracker.update(torch.zeros(1, tracker.settings["width"]), [token])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            classifier.predict(tracker.finish())
    except (AttributeError, UserWarning, ValueError) as error:
        raise ValueError(f"{file} cannot judge this server's traces: {error}") from None


def _vllm_arguments(model: str, given: list[str], own: dict[str, Any]) -> Any:
    from vllm import envs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    parser = FlexibleArgumentParser(prog="stepdiv")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", model, *given])
    several = max(args.data_parallel_size, args.api_server_count or 1) > 1
    other = getattr(envs, "VLLM_USE_RUST_FRONTEND", False)
    if several or other or any(getattr(args, name, False) for name in _NEEDS_ONE_PROCESS):
        raise ValueError(
            "stepdiv needs one engine behind one HTTP server in Python. It cannot serve with data "
            "parallelism, several API servers, gRPC or the Rust frontend; start one for each GPU"
        )
    if args.worker_extension_cls:
        raise ValueError("stepdiv sets --worker-extension-cls itself")
    args.model, args.worker_extension_cls = model, own["worker_extension_cls"]
    args.logits_processors = [*own["logits_processors"], *(args.logits_processors or ())]
    args.additional_config = {**args.additional_config, **own["additional_config"]}
    args.middleware = [f"{Middleware.__module__}.{Middleware.__name__}", *args.middleware]
    return args


def serve(
    context: Context,
    model: Annotated[str, Argument(help="Its name on the Hub, or its folder. Put it first.")],
    classifier_file: Annotated[
        Path | None, Option(help="What `stepdiv fit` wrote, to judge each trace with.")
    ] = None,
    steps: Steps = "line",
    token_class: TokenClass = None,
    exclude: Exclude = None,
    thinking: Thinking = None,
    confidence_k: ConfidenceK = 0,
    sfc_memory_mb: Annotated[
        float | None, Option(min=0, help="For SFC. By default 64 steps a row, up to 2000.")
    ] = None,
    max_rows: Annotated[
        int | None, Option(min=1, help="Samples traced at once. By default 1.25 × --max-num-seqs.")
    ] = None,
    wait: Annotated[
        float, Option(min=0, help="The seconds that a sample waits for a row, before an error.")
    ] = 300,
) -> None:
    """Start vLLM's server, with exact traces for requests that ask. Other options are vLLM's."""
    options: dict[str, Any] = {
        "steps": json_or_text(steps),
        "token_classes": token_classes(token_class),
    }
    options |= {"exclude": exclude, "thinking": thinking, "confidence_k": confidence_k}
    options |= {} if sfc_memory_mb is None else {"sfc_memory_mb": sfc_memory_mb}
    classifier = classifier_file and stepdiv.load_estimator(classifier_file)
    args = _vllm_arguments(
        model, context.args, stepdiv.vllm.engine_arguments(max_rows=max_rows, **options)
    )
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.tokenizers import cached_tokenizer_from_config

    ServeSubcommand().validate(args)
    config = AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_engine_config()
    check_config(config)
    tracker = stepdiv.Tracker(
        cached_tokenizer_from_config(config.model_config), **options, eos_token_id=[]
    )
    tracker.settings.update(
        worker_settings(config.model_config, config.model_config.get_vocab_size())
    )
    if classifier_file:
        check_classifier(classifier, tracker, classifier_file)
    judge = functools.partial(describe, classifier)
    Middleware.make_engine = functools.partial(
        TracedEngine, tracker=tracker, describe=judge, wait=wait
    )
    ServeSubcommand.cmd(args)
