"""Which traces answer the same problem."""

import array
import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stepdiv.core.trace import Trace
from stepdiv.core.trace.request_settings import MEDIA, QUESTION_START, without_dates
from stepdiv.metrics.arguments import Indices

# As a server's messages are written out, and as most templates read without their special tokens.
_TO_LAST_MESSAGE = re.compile(r".*(?:^(?:user|human): |user\n)", re.DOTALL | re.MULTILINE)
_NEARLY_ALL = 0.9


def _prompt_parts(trace: Trace) -> tuple[str, str]:
    """What comes before the user's last message, and the rest."""
    if (start := trace.settings.get(QUESTION_START)) is None:
        start = match.end() if (match := _TO_LAST_MESSAGE.match(trace.prompt)) else 0
    return trace.prompt[:start], trace.prompt[start:]


def _checksum(trace: Trace, text: str) -> bytes | None:
    if trace.prompt.strip():
        shown = " ".join(text.split()).encode(errors="replace")
    elif not (shown := trace.prompt_ids.tobytes()):
        return None
    media = "".join(str(trace.meta[name]) for name in MEDIA if (trace.meta or {}).get(name))
    return hashlib.blake2b(shown + media.encode(errors="replace"), digest_size=12).digest()


def question_key(trace: Trace) -> bytes | None:
    """A checksum of what the model was shown, but for the day's date, if the trace knows that."""
    before, message = _prompt_parts(trace)
    return _checksum(trace, without_dates(before) + message)


def _message_key(trace: Trace) -> bytes | None:
    return _checksum(trace, without_dates(_prompt_parts(trace)[1]))


class Grouping:
    """Numbers the problems of the traces that go by, in the order in which they first appear."""

    def __init__(self, traces: Iterable[Trace] = ()) -> None:
        self._nodes: dict[Hashable, int] = {}
        self._questions, self._groups, self._messages = (array.array("q") for _ in range(3))
        for trace in traces:
            self.add(trace)

    def add(self, trace: Trace) -> None:
        group = None if trace.group is None else ("group", trace.group)
        question = question_key(trace) or group or len(self._questions)
        message = ("message", _message_key(trace) or question)
        for nodes, key in (
            (self._questions, question),
            (self._groups, group or question),
            (self._messages, message),
        ):
            nodes.append(self._nodes.setdefault(key, len(self._nodes)))

    def _linked(self, *columns: Sequence[int] | Indices) -> Indices:
        """Traces get one number if they share a question, or a node in one of these columns."""
        questions = np.array(self._questions, np.intp)
        if not len(questions):
            return questions
        ends = np.tile(questions, len(columns)), np.concatenate(columns)
        links = coo_array((np.ones(len(ends[0])), ends), (len(self._nodes),) * 2)
        components = connected_components(links, directed=False)[1][questions]
        return np.unique(components, return_inverse=True)[1]

    def questions(self) -> Indices:
        """Samples, which vote and agree, share a prompt or a group."""
        return self._linked(self._groups)

    def problems(self) -> Indices:
        """
        What no fold may part and a bound counts once: samples, and traces with one last message.

        A message that nearly all the prompts end in, such as "Answer from the text above", tells
        no problems apart, so there the whole prompt does.
        """
        questions, messages = np.array(self._questions, np.intp), np.array(self._messages, np.intp)
        prompts = np.bincount(messages[np.unique(questions, return_index=True)[1]])
        is_fixed = (prompts > _NEARLY_ALL * prompts.sum())[messages]
        return self._linked(self._groups, np.where(is_fixed, questions, messages))

    def why_fewer(self) -> str:
        """A sentence for a message of too few problems, if their groups would suggest more."""
        problems = len(set(self.problems().tolist()))
        if problems == len(set(self._groups)):
            return ""
        return (
            f" The {len(self._groups)} traces count as {problems} "
            f"{'problem' if problems == 1 else 'problems'}, since those that ask the same are one, "
            "whatever their groups. If they differ in something else, such as an attached file, "
            'name that in each trace\'s meta["media"], or in a column `media`.'
        )


def are_samples(traces: Sequence[Trace]) -> bool:
    """Whether nothing shows that they answer different problems."""
    named = [trace for trace in traces if trace.group is not None or question_key(trace)]
    groups = {trace.group for trace in named} - {None}
    if len(groups) < 2 and len(set(map(_message_key, named)) - {None}) < 2:
        return True
    return not Grouping(named).questions().any()


def problem_numbers(traces: Iterable[Trace]) -> Indices:
    return Grouping(traces).problems()


def samples_by_question(traces: Iterable[Trace]) -> list[list[int]]:
    """The positions of each question's samples."""
    questions = Grouping(traces).questions().tolist()
    samples: list[list[int]] = [[] for _ in set(questions)]
    for position, question in enumerate(questions):
        samples[question].append(position)
    return samples
