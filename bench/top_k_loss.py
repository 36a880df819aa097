"""
What traces from a server's top log-probabilities lose against exact ones, on the same responses.

    python bench/top_k_loss.py MODEL FILE FOLDER > results.json

FILE has labelled responses, as for `stepdiv score`. The model reads each once, and its logits make
both the exact trace and the replies that a server would have given. FOLDER keeps them all.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import stepdiv
from stepdiv.core.scoring import evaluating, teacher_force, tokenize
from stepdiv.core.trace.bootstrap import bootstrap
from stepdiv.hosts.loading import load_model
from stepdiv.metrics.answer_metrics import auroc_of_rows
from stepdiv.toolkit.files.problems import read_problems
from stepdiv.toolkit.predict.confidence import can_be_judged
from stepdiv.toolkit.predict.evaluation.cross_validation import CrossValidation
from stepdiv.toolkit.runs.pipeline import messages_for
from stepdiv.toolkit.runs.run_config import RunConfig

KS = (20, 5, 0)


def traces_of(model, tokenizer, problem):
    text = tokenize(tokenizer, messages_for(problem, RunConfig("")), problem.response, {})
    forced, tokens = (
        teacher_force(model, [text.prompt], [text.response]),
        torch.tensor(text.response),
    )
    logits = forced.split.head(forced.predicting[0])
    tracker = stepdiv.Tracker(tokenizer, token_classes=["numbers"], eos_token_id=[])
    for t in range(len(tokens)):
        tracker.update(logits[t : t + 1], tokens[t : t + 1])
    (exact,) = traces = tracker.finish(prompts=[text.prompt])
    for k in KS:
        values, ids = (x.tolist() for x in logits.float().log_softmax(-1).topk(k))
        reply = {"tokens": exact.tokens["text"], "logprobs": exact.tokens["logprob"].tolist()}
        reply["top_logprobs"] = [
            dict(zip(*pair, strict=True)) for pair in zip(ids, values, strict=True)
        ]
        traces += stepdiv.from_completion(reply, prompt=exact.prompt)
    for trace in traces:
        trace.group, trace.label = problem.group, problem.correct
        trace.finish_reason = problem.meta.get("finish_reason")
    return traces


def compared(exact, *others):
    validation = CrossValidation(exact, repeats=5)
    classifier, rows = stepdiv.CorrectnessClassifier(), {}

    def auroc_of(traces):
        scores = CrossValidation(traces, repeats=5).of_classifier(classifier)
        return auroc_of_rows(validation.right, [each.values for each in scores])

    def joined(traces, table, name):
        return np.concatenate([getattr(trace, table)[name] for trace in traces])

    whole = auroc_of(exact)
    rows["exact"] = {"auroc": bootstrap(whole, validation.problems)}
    for k, traces in zip(KS, others, strict=True):
        own = auroc_of(traces)
        row = rows[f"top {k}"] = {"auroc": bootstrap(own, validation.problems)}
        row["against exact"] = bootstrap(lambda x, own=own: own(x) - whole(x), validation.problems)
        if k:
            gap = joined(exact, "tokens", "entropy") - joined(traces, "tokens", "top_k_entropy")
            js = abs(joined(exact, "csd", "js") - joined(traces, "csd", "top_k/js"))
            row |= {"entropy missed: mean, most": [gap.mean(), gap.max()]}
            row |= {"JS off by: mean, most": [js.mean(), js.max()]}
    return {
        name: {k: np.round(np.array(x, float), 3).tolist() for k, x in row.items()}
        for name, row in rows.items()
    }


if __name__ == "__main__":
    name, file, folder = sys.argv[1:]
    problems = read_problems(file, {}, scoring=True).problems
    paths = [Path(folder, f"{i:05}.safetensors") for i in range(len(problems))]
    model, tokenizer = load_model(name, "cpu", "bfloat16")
    Path(folder).mkdir(parents=True, exist_ok=True)
    with evaluating(model):
        for problem, path in zip(problems, paths, strict=True):
            if not path.exists():
                stepdiv.save(traces_of(model, tokenizer, problem), path)
    whole = (kinds for kinds in map(stepdiv.load, paths) if all(map(can_be_judged, kinds)))
    print(json.dumps(compared(*zip(*whole, strict=True)), indent=1))
