"""`stepdiv serve`: vLLM's own server, with a trace in each reply that asks for one."""

import copy
import functools
import os
import threading
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Context, Option

import stepdiv
from stepdiv.cli.classifier_file import CheckSettings, load_classifier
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
from stepdiv.core.trace import Trace
from stepdiv.hosts import Middleware, TracedEngine, as_json, check_config, worker_settings

_READABLE = ("text", "thinking", "entropy", "self_certainty", "logprob", "csd/js", "sfc/js")
_NEEDS_ONE_PROCESS = ("grpc", "headless", "data_parallel_external_lb", "data_parallel_hybrid_lb")
_DRIFT_EVERY = 500  # traces


class Describer:
    """What a choice gets: its trace, its steps in plain JSON, and the classifier's verdict."""

    def __init__(self, classifier: Any) -> None:
        self._classifier, self._lock = classifier, threading.Lock()
        self._assessor: Any = None

    def _verdict(self, trace: Trace) -> dict[str, Any]:
        from stepdiv.toolkit.predict.confidence import Assessor
        from stepdiv.toolkit.predict.provenance import UnfitTrace

        verdict: dict[str, Any] = {"probability": None, "accepted": False}
        with self._lock:
            self._assessor = self._assessor or Assessor(self._classifier)
            try:
                result = self._assessor([trace])
                verdict["probability"] = result.values[0]
                verdict["accepted"] = result.accepted is not None and result.accepted[0]
            except UnfitTrace as error:  # such as by its request's sampling, adapter or grammar
                verdict["refused"] = f"this trace {error.args[1]}"
            if self._assessor.count >= _DRIFT_EVERY:
                self._assessor.warn_of_drift()
                self._assessor = None
        if not hasattr(self._classifier, "predict_proba"):
            del verdict["probability"]
        if not isinstance(self._classifier, stepdiv.Gate):
            del verdict["accepted"]
        return verdict

    def __call__(self, trace: Trace) -> dict[str, Any]:
        columns = trace.to_dict()
        described = as_json(trace) | {"steps": {x: columns[x] for x in _READABLE if x in columns}}
        return as_plain(described | ({} if self._classifier is None else self._verdict(trace)))


def check_classifier(classifier: Any, tracker: stepdiv.Tracker, tokenizer: Any, file: Path) -> None:
    """Judges a made-up trace, so that what would fail on every request fails now."""
    # A trace with no words is given no confidence, and so would pass any check.
    for token in tokenizer.encode("It is 2.\n\nSo it is 2.", add_special_tokens=False):
        tracker.update(torch.zeros(1, tracker.settings["width"]), [token])
    (trace,) = tracker.finish()
    trace.end("stop")
    for logits in ("processed", trace.settings["logits"]):  # a request may bring a grammar
        trace.settings["logits"] = logits
        try:
            stepdiv.confidence([trace], classifier)
            return
        except ValueError as error:
            fault = error
    raise ValueError(f"{file} cannot judge this server's traces: {fault}")


def _vllm_arguments(model: str, given: list[str], own: dict[str, Any]) -> Any:
    from vllm import envs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # As `vllm serve` does, with a function that moves between versions: CUDA survives no fork.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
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
    check_settings: CheckSettings = True,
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
    classifier = load_classifier(classifier_file, check_settings)
    args = _vllm_arguments(
        model, context.args, stepdiv.vllm.engine_arguments(max_rows=max_rows, **options)
    )
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.tokenizers import cached_tokenizer_from_config

    ServeSubcommand().validate(args)
    config = AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_engine_config()
    check_config(config)
    tokenizer = cached_tokenizer_from_config(config.model_config)
    tracker = stepdiv.Tracker(tokenizer, **options, eos_token_id=[])
    tracker.settings.update(
        worker_settings(config.model_config, config.model_config.get_vocab_size())
    )
    if classifier_file:
        check_classifier(classifier, tracker, tokenizer, classifier_file)
    Middleware.make_engine = functools.partial(
        TracedEngine, tracker=tracker, describe=Describer(classifier), wait=wait
    )
    ServeSubcommand.cmd(args)
