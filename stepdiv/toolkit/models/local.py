"""A transformers model in this process."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stepdiv.core.ops.checks import whole_number
from stepdiv.core.scoring.choices import Question, choice_probabilities
from stepdiv.core.scoring.forward import SplitModel, context_length, evaluating
from stepdiv.core.scoring.teacher_forcing import generation_inputs
from stepdiv.core.scoring.transcripts import Transcriber
from stepdiv.toolkit.models.cache import digest
from stepdiv.toolkit.models.language_model import LanguageModel, Missing, Prompt, Results

_QUESTIONS_AT_ONCE = 64
TOO_LONG = Missing("the text is longer than the model's context")
BROKEN = Missing("the model's logits are not finite")


def fingerprint(model: Any) -> str:
    """Tells apart two models of one name, by a sample of each of their weights."""
    samples = [p.detach().flatten()[:: max(1, p.numel() // 16)] for p in model.parameters()]
    values = [each.float().tolist() for each in samples if not each.is_meta]
    return digest(type(model).__name__, str(model.dtype), values).hex()[:16]


def _own_generator(device: torch.device) -> Any:
    """Sampling leaves the caller's random state as it was."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


class LocalModel(LanguageModel):
    """
    A transformers model, for estimators to ask.

    Args:
        model: A language model, or one that also takes images.
        tokenizer: Its tokenizer, or for images its processor.
        batch_size: How many replies are written at once. Closed questions share a forward pass
            up to 256 tokens for each of these.
        seed: Of the sampling.
        cache: A file that keeps every result, so that nothing is computed twice.
        chat_template_kwargs: For the chat template. Thinking is off unless it is turned on here.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        batch_size: int = 16,
        seed: int = 0,
        cache: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        SplitModel(model)  # refuses what is not a language model
        self.model, self.tokenizer = model, getattr(tokenizer, "tokenizer", tokenizer)
        self._processor = tokenizer if hasattr(tokenizer, "image_processor") else None
        self._batch_size = whole_number(batch_size, "batch_size", least=1)
        thinks = "enable_thinking" in str(tokenizer.chat_template)
        self._template: dict[str, Any] = {"enable_thinking": False} if thinks else {}
        self._template |= chat_template_kwargs or {}
        wording = [self._template, tokenizer.chat_template]
        identity = [fingerprint(model), wording, whole_number(seed, "seed")]
        super().__init__(model.config.name_or_path, identity, cache)

    def _text(self, prompt: Prompt) -> str:
        if prompt.images and not self._processor:
            raise ValueError("images need a model that takes them, given with its processor")
        if self._processor:
            messages: list[dict[str, Any]] = [
                {**m, "content": [{"type": "text", "text": m["content"]}]} for m in prompt.messages
            ]
            first = next((m for m in messages if m["role"] == "user"), messages[0])
            first["content"][:0] = [{"type": "image"} for _ in prompt.images]
            text = self._processor.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._template
            )
        elif self.tokenizer.chat_template:
            text = Transcriber(self.tokenizer, self._template).render(prompt.messages, True)
        else:
            text = "".join(f"{message['content']}\n\n" for message in prompt.messages)
        opening = prompt.begun + prompt.cue
        return (text + " " * bool(opening and text.endswith(":")) + opening).rstrip(" ")

    def _question(self, prompt: Prompt) -> tuple[Question, Any]:
        """The prompt's text and tokens, and with images all of the model's inputs."""
        text, bare = self._text(prompt), not (self._processor or self.tokenizer.chat_template)
        if not (prompt.images and self._processor):
            return Question(text, tuple(self.tokenizer.encode(text, add_special_tokens=bare))), None
        images = [[image.convert("RGB") for image in prompt.images]]
        processed = self._processor(
            text=[text], images=images, add_special_tokens=False, return_tensors="pt"
        ).to(self.model.device, self.model.dtype)
        return Question(text, tuple(processed["input_ids"][0].tolist())), processed

    def _batches(
        self, prompts: list[Prompt], order: Sequence[int], size: int, room: int
    ) -> Iterator[tuple[dict[int, Question], Any]]:
        """Prompts that can run together. One with images runs alone; one too long, not at all."""
        limit, waiting = context_length(self.model) or np.inf, {}
        for i in order:
            question, processed = self._question(prompts[i])
            if len(question.ids) + room > limit:
                continue
            if processed:
                yield {i: question}, processed
                continue
            waiting[i] = question
            if len(waiting) == size:
                yield waiting, None
                waiting = {}
        if waiting:
            yield waiting, None

    def _choose(self, prompts: list[Prompt], choices: list[str]) -> Results:
        left = dict.fromkeys(range(len(prompts)), TOO_LONG)
        room = max(len(self.tokenizer.encode(choice)) for choice in choices) + 1
        for batch, processed in self._batches(prompts, list(left), _QUESTIONS_AT_ONCE, room):
            questions, tokens = list(batch.values()), 256 * self._batch_size
            with evaluating(self.model):
                shares = choice_probabilities(
                    self.model, self.tokenizer, questions, choices, tokens, processed
                )
            found = [p.tolist() if np.isfinite(p).all() else BROKEN for p in shares]
            for i in batch:
                del left[i]
            yield dict(zip(batch, found, strict=True))
        yield left

    def _write(self, prompts: list[Prompt], max_new_tokens: int, temperature: float) -> Results:
        left = dict.fromkeys(range(len(prompts)), TOO_LONG)
        order = sorted(left, key=lambda i: -len(self._text(prompts[i])))
        sampling = {"temperature": temperature} if temperature else {}
        for batch, processed in self._batches(prompts, order, self._batch_size, max_new_tokens):
            rows = [question.ids for question in batch.values()]
            inputs = generation_inputs(self.model, self.tokenizer, rows) | dict(processed or {})
            with evaluating(self.model), _own_generator(self.model.device):
                seed = digest(self._identity, [prompts[i] for i in batch])
                torch.manual_seed(int.from_bytes(seed[:4]))
                made = self.model.generate(
                    **inputs,
                    max_new_tokens=max_new_tokens,
                    do_sample=bool(temperature),
                    num_beams=1,
                    **sampling,
                )
            start = 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            texts = self.tokenizer.batch_decode(made[:, start:], skip_special_tokens=True)
            for i in batch:
                del left[i]
            yield dict(zip(batch, texts, strict=True))
        yield left
