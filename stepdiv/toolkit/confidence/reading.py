"""One forward pass over a case, for the estimators that look inside the model."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stepdiv.core.ops.stats import self_certainty
from stepdiv.core.scoring.forward import SplitModel, context_length, decoder_layers, evaluating
from stepdiv.core.scoring.hidden import choose_layer
from stepdiv.core.scoring.teacher_forcing import LOGITS_AT_ONCE, model_inputs
from stepdiv.core.scoring.transcripts import Transcriber, Transcript
from stepdiv.toolkit.confidence.base import Estimator, as_model
from stepdiv.toolkit.models.case import Case, chat, joined
from stepdiv.toolkit.models.language_model import Missing, Prompt, Results
from stepdiv.toolkit.models.local import BROKEN, TOO_LONG, LocalModel


class Reading(NamedTuple):
    """A row for each step."""

    tokens: NDArray[np.float32]
    self_certainty: NDArray[np.float32]
    middle: NDArray[np.float32]
    """The mean hidden state, from five eighths up the model."""
    final: NDArray[np.float32]
    """What the output layer gets at the step's last token."""


def _transcript(model: LocalModel, case: Case) -> Transcript:
    transcriber, messages = Transcriber(model.tokenizer, model._template), chat(case)
    if case.questions:
        first = len(messages) - 2 * len(case.steps) + 1
        return transcriber(messages[:first], messages[first:])
    question, _ = model._question(Prompt(messages[:-1]))
    # The last step ends like the others, so that a step reads the same whatever follows it.
    return transcriber(question.ids, [*case.steps[:-1], joined(case.steps[-1:])])


def _read_one(model: Any, transcript: Transcript) -> NDArray[np.float32]:
    split, outputs = SplitModel(model), []
    inputs, (start,) = model_inputs(model, [transcript.prompt], [transcript.response])
    layer = decoder_layers(model)[(choose_layer(model, True) or 1) - 1]
    with evaluating(model), layer.register_forward_hook(lambda m, x, y: outputs.append(y)):
        final = split.body(**inputs, use_cache=False)[0][0]
        middle = (outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0])[0]
        chunks = final[start - 1 : -1].split(max(1, LOGITS_AT_ONCE // split.width))
        certainty = torch.cat([self_certainty(split.head(chunk)) for chunk in chunks])
    rows = []
    for step in np.split(np.arange(len(transcript.response)), transcript.openings):
        at = torch.from_numpy(step[transcript.chosen[step]])
        if not len(at):
            raise ValueError("a step has no token")
        count = certainty.new_full((1,), len(at))
        means = certainty[at].mean(0, keepdim=True), middle[start + at].float().mean(0)
        rows.append(torch.cat([count, *means, final[start + at[-1]].float()]).cpu())
    return torch.stack(rows).numpy()


def read(model: LocalModel, cases: Sequence[Case]) -> list[Reading | Missing]:
    if any(case.images for case in cases):
        raise ValueError("this estimator reads text only; for images use Judge or PTrue")
    width = model.model.get_output_embeddings().weight.shape[1]

    def _read(requests: list[dict[str, Any]]) -> Results:
        for i, request in enumerate(requests):
            yield {i: _encoded(model, Case(**request))}

    def decoded(case: Case, text: str) -> Reading:
        rows = np.frombuffer(base64.b64decode(text), "<f4").reshape(len(case.steps), -1)
        return Reading(rows[:, 0], rows[:, 1], rows[:, 2:-width], rows[:, -width:])

    found = model._remembered(_read, [vars(case) for case in cases])
    return [
        x if isinstance(x, Missing) else decoded(c, x) for c, x in zip(cases, found, strict=True)
    ]


def _encoded(model: LocalModel, case: Case) -> str | Missing:
    if not case.steps or not all(step.strip() for step in case.steps):
        return Missing("a step is empty")
    transcript = _transcript(model, case)
    if len(transcript.prompt) + len(transcript.response) > (context_length(model.model) or np.inf):
        return TOO_LONG
    rows = _read_one(model.model, transcript)
    return (
        base64.b64encode(rows.astype("<f4").tobytes()).decode()
        if np.isfinite(rows).all()
        else BROKEN
    )


class Reader(Estimator):
    """An estimator that is a function of a `Reading`. One pass serves all the steps."""

    def __init__(self, model: LocalModel) -> None:
        self.model = as_model(model, LocalModel)

    def _values(self, reading: Reading, whole: bool) -> NDArray[Any]:
        """One for each step, or for the whole one alone."""
        raise NotImplementedError

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        readings = read(self.model, cases)
        return [x if isinstance(x, Missing) else self._values(x, whole)[-1] for x in readings]

    def _of_steps(self, cases: list[Case]) -> Sequence[float | Missing]:
        values: list[Any] = []
        for case, x in zip(cases, read(self.model, cases), strict=True):
            values += [x] * len(case.steps) if isinstance(x, Missing) else [*self._values(x, False)]
        return values


class SelfCertainty(Reader):
    """The mean self-certainty of the tokens, in nats. It ranks, and is not a probability."""

    name = "self_certainty"
    is_probability = False

    def _values(self, reading: Reading, whole: bool) -> NDArray[Any]:
        certainty = reading.self_certainty
        return np.average(certainty, weights=reading.tokens, keepdims=True) if whole else certainty
