"""
Does comparing a summary with and without its article find the unsupported sentences?

    python bench/with_and_without_source.py MODEL FILE...

Each line of a FILE has an `article`, a summary's `sentences`, and whether each is `supported`.
"""

import json
import sys
from pathlib import Path

import numpy as np

import stepdiv
from stepdiv.hosts.loading import load_model


def asking(article):
    return [{"role": "user", "content": f"{article}\n\nSummarise the news article.".strip()}]


name, *files = sys.argv[1:]
model, tokenizer = load_model(name)
for file in files:
    rows = [json.loads(line) for line in Path(file).read_text("utf-8").splitlines()]
    summaries = [[f"{sentence} " for sentence in row["sentences"]] for row in rows]
    prompts, without = [asking(row["article"]) for row in rows], [asking("")] * len(rows)
    traces = stepdiv.compare(
        model, model, tokenizer, prompts, summaries, other_prompts=without, batch_size=1
    ).traces
    kl, logprob, other, length = (
        np.concatenate([trace.steps[column] for trace in traces])
        for column in ("compare/kl", "logprob", "compare/logprob", "length")
    )
    supported = np.concatenate([row["supported"] for row in rows])
    articles = np.repeat(np.arange(len(rows)), [*map(len, summaries)])
    scores = {"kl": kl, "gain in logprob": logprob - other, "logprob": logprob, "length": -length}
    aurocs = {
        score: [
            stepdiv.metrics.auroc(supported, values),
            *stepdiv.metrics.auroc_interval(supported, values, groups=articles),
        ]
        for score, values in scores.items()
    }
    case = {"model": name, "file": Path(file).name, "sentences": len(supported)}
    print(json.dumps(case | {"auroc": aurocs}), flush=True)
