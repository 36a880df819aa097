"""What two models are compared on: plain text in windows, problems with responses, or a run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stepdiv.core.answers.grading import Grade, Grader
from stepdiv.core.scoring import Tokenized, text_of_ids
from stepdiv.core.trace import Trace, folder, scan
from stepdiv.toolkit.files.columns import ROLES
from stepdiv.toolkit.files.problems import Problem, Problems, read_problems, spelling
from stepdiv.toolkit.files.readers import READERS, read_rows
from stepdiv.toolkit.files.table_rows import column_key
from stepdiv.toolkit.files.text_files import read_text

_TABLES = {suffix for suffixes in READERS for suffix in suffixes} - {".txt"}


class _NoAnswer(Grader):
    """Plain text answers no question, so its last number is no answer."""

    def __call__(self, response: str, *, cut_off: bool = False) -> Grade:
        return Grade(None, None)


def _windows(text: str, tokenizer: Any, window: int) -> Iterator[Problem]:
    """Every token is compared once. Past the first window, half of each is only read."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    bos = tokenizer.encode("a")[:1]
    bos = bos if bos == [tokenizer.bos_token_id] else []
    room = window - len(bos)
    start, stop, number = 0 if bos else 1, room, 1
    while start < len(ids):
        ends = range(stop, max(start, stop - 4), -1)  # so as to cut no character in two
        whole = (x for x in ends if text_of_ids(tokenizer, ids[start:x][-8:])[-1:] != "\ufffd")
        stop = next(whole, stop)
        prompt, response = bos + ids[max(0, stop - room) : start], ids[start:stop]
        question = f"Window {number}, after: {text_of_ids(tokenizer, prompt[-40:])}"
        tokens = Tokenized(prompt, response, np.ones(len(response), bool))
        meta = {"question": question}
        yield Problem(f"window {number}", question, _NoAnswer(None), meta, False, number, 0, tokens)
        start, stop, number = stop, stop + room // 2, number + 1


def _tokens_of(trace: Trace, tokenizer: Any) -> Tokenized | None:
    """The very tokens that were generated, if they are this tokenizer's."""
    prompt, response = trace.prompt_ids.tolist(), trace.token_ids.tolist()
    texts = text_of_ids(tokenizer, prompt), text_of_ids(tokenizer, response)
    if not prompt or min(response, default=-1) < 0 or texts != (trace.prompt, trace.text):
        return None
    turns = trace.steps["start"][1:][np.diff(trace.steps["turn"]) > 0].tolist()
    return Tokenized(prompt, response, np.array(trace.tokens["included"]), turns)


def _of_run(path: Path, tokenizer: Any, limit: int | None) -> Problems:
    problems = Problems(columns="the responses are the run's own")
    groups, counts = dict[str, str | int](), Counter[str | int]()
    for number, trace in enumerate(islice(scan(path), limit)):
        question, place = trace.meta.get("question") or trace.prompt, f"trace {number}"
        if not (question and trace.n_tokens):
            problems.faults.append(f"{place}: it has no {'response' if question else 'prompt'}")
            continue
        meta = trace.meta | {"question": question, "finish_reason": trace.finish_reason}
        problem = Problem(place, question, Grader(None), meta, correct=trace.label)
        problem.response = _tokens_of(trace, tokenizer) or trace.text
        name = number if trace.group is None else trace.group
        problem.group = groups.setdefault(spelling(question), name)
        problem.sample = counts[problem.group]
        counts[problem.group] += 1
        problems.problems.append(problem)
    return problems


def _plain_text(source: str, split: str | None, named: Mapping[str, str | None]) -> str | None:
    """A text file's, or that of a table or data set with a column `text` and no questions."""
    path = Path(source)
    if path.is_file() and path.suffix.lower() not in _TABLES:
        return read_text(path)
    if any(named.values()):
        return None
    texts: list[str] = []
    for row in read_rows(source, [*ROLES["question"], "doc", "text"], split):
        values = {column_key(name): value for name, value in row.values.items()}
        if not texts and ("text" not in values or values.keys() & ROLES["question"]):
            return None
        if row.fault:
            raise ValueError(f"{source}: {row.place}: {row.fault}")
        texts.append(str(values.get("text") or ""))
    return "".join(text if text.endswith("\n") else f"{text}\n" for text in texts if text)


def read_compared_texts(
    source: str,
    named: Mapping[str, str | None],
    tokenizer: Any,
    *,
    window: int,
    split: str | None = None,
    limit: int | None = None,
    **options: Any,
) -> Problems:
    """The rest is as for `read_problems`."""
    path = Path(source)
    if (path / folder.MANIFEST).exists() or path.suffix == ".safetensors":
        problems = _of_run(path, tokenizer, limit)
    elif (text := _plain_text(source, split, named)) is not None:
        windows = list(islice(_windows(text, tokenizer, window), limit))
        problems = Problems(windows, columns=f"it is plain text, in windows of {window} tokens")
    else:
        return read_problems(source, named, scoring=True, split=split, limit=limit, **options)
    if not problems.problems:
        raise ValueError(f"{source} has no text to compare on")
    return problems
