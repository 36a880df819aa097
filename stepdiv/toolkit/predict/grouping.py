"""Which traces answer the same problem."""

import array
import hashlib
from collections.abc import Hashable, Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stepdiv.core.trace import Trace
from stepdiv.core.trace.request_settings import MEDIA
from stepdiv.metrics.arguments import Indices


def question_key(trace: Trace) -> bytes | None:
    """A checksum of what the model was shown, if the trace knows that."""
    prompt = " ".join(trace.prompt.split()).encode(errors="replace") or trace.prompt_ids.tobytes()
    if not prompt:
        return None
    media = "".join(str(trace.meta[name]) for name in MEDIA if (trace.meta or {}).get(name))
    return hashlib.blake2b(prompt + media.encode(errors="replace"), digest_size=12).digest()


class Grouping:
    """Numbers the problems of the traces that go by, in the order in which they first appear."""

    def __init__(self, traces: Iterable[Trace] = ()) -> None:
        self._nodes: dict[Hashable, int] = {}
        self._questions, self._groups = array.array("q"), array.array("q")
        for trace in traces:
            self.add(trace)

    def add(self, trace: Trace) -> None:
        group = None if trace.group is None else ("group", trace.group)
        question = question_key(trace) or group or len(self._questions)
        self._questions.append(self._nodes.setdefault(question, len(self._nodes)))
        self._groups.append(self._nodes.setdefault(group or question, len(self._nodes)))

    def questions(self) -> Indices:
        """Samples, which vote and agree, have one prompt or, having none, one group."""
        return np.unique(np.array(self._questions, np.intp), return_inverse=True)[1]

    def problems(self) -> Indices:
        """Traces that share a prompt or a group, which no fold may part and a bound counts once."""
        questions, groups = np.array(self._questions, np.intp), np.array(self._groups, np.intp)
        if not len(questions):
            return questions
        links = coo_array((np.ones(len(groups)), (questions, groups)), (len(self._nodes),) * 2)
        return connected_components(links, directed=False)[1][questions].astype(np.intp)


def problem_numbers(traces: Iterable[Trace]) -> Indices:
    return Grouping(traces).problems()


def samples_by_question(traces: Iterable[Trace]) -> list[list[int]]:
    """The positions of each question's samples."""
    questions = Grouping(traces).questions().tolist()
    samples: list[list[int]] = [[] for _ in set(questions)]
    for position, question in enumerate(questions):
        samples[question].append(position)
    return samples
