"""Asks a transformers model in this process."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepdiv.core.answers import after_thinking
from stepdiv.core.ops import whole_number
from stepdiv.core.scoring import (
    cache_argument,
    choice_probabilities,
    context_length,
    encode_chat,
    evaluating,
    input_device,
    is_chat_model,
    output_layer,
    prefill,
    render_chat,
    shares_prefixes,
    skip_thinking,
    weight_samples,
)
from stepdiv.core.tracking import reply_text
from stepdiv.estimators.models.cache import digest
from stepdiv.estimators.models.language_model import CutOff, LanguageModel, Prompt, Results
from stepdiv.hosts.client import Missing
from stepdiv.hosts.loading import generate

TOO_LONG = Missing("the text is longer than the model's context")
BROKEN = Missing("the model's logits are not finite")
_QUESTIONS_AT_ONCE = 64


def fingerprint(model: Any) -> str:
    """Tells apart two models of one name, by a sample of each of their weights."""
    return digest(type(model).__name__, str(model.dtype), weight_samples(model)).hex()[:16]


class _Encoded(NamedTuple):
    prompt: Prompt
    text: str
    ids: tuple[int, ...]
    processed: Mapping[str, Any]
    """For a prompt with images, all of the model's inputs."""


class LocalModel(LanguageModel):
    """
    A transformers model, for estimators to ask.

    What the prompts of a batch share, such as a response's earlier steps, is read once. Models with
    sliding windows, recurrent layers or images read each prompt whole.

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
        output_layer(model)  # refuses what is not a language model
        self.model, self.tokenizer = model, getattr(tokenizer, "tokenizer", tokenizer)
        self._processor = tokenizer if hasattr(tokenizer, "image_processor") else None
        self._context = context_length(model) or np.inf
        self._batch_size = whole_number(batch_size, "batch_size", least=1)
        template = getattr(tokenizer, "chat_template", None)
        thinks = "enable_thinking" in str(template)
        self._template: dict[str, Any] = {"enable_thinking": False} if thinks else {}
        self._template |= chat_template_kwargs or {}
        wording = [self._template, template]
        self._skip = ""
        if is_chat_model(tokenizer):
            greeting = render_chat(tokenizer, [{"role": "user", "content": "Hi"}], self._template)
            self._skip = skip_thinking(self.tokenizer, greeting)
            wording += [self._skip] * bool(self._skip)
        identity = [fingerprint(model), wording, whole_number(seed, "seed")]
        super().__init__(model.config.name_or_path, identity, cache)

    def _may_think(self, prompt: Prompt) -> bool:
        """In a reply that is written. A closed question, like a cue, leaves no room for it."""
        allowed = self._template.get("enable_thinking") and not prompt.cue
        return bool(allowed) or after_thinking(prompt.prefill) != prompt.prefill

    def _text(self, prompt: Prompt, may_think: bool = True) -> str:
        if self._processor:
            messages: list[dict[str, Any]] = [
                {**m, "content": [{"type": "text", "text": m["content"]}]} for m in prompt.messages
            ]
            first = next((m for m in messages if m["role"] == "user"), messages[0])
            first["content"][:0] = [{"type": "image"} for _ in prompt.images]
            text = render_chat(self._processor, messages, self._template)
        elif prompt.images:
            raise ValueError("images need a model that takes them, given with its processor")
        elif is_chat_model(self.tokenizer):
            text = render_chat(self.tokenizer, prompt.messages, self._template)
        else:
            text = "".join(f"{message['content']}\n\n" for message in prompt.messages)
        opening = prompt.prefill + prompt.cue
        text += "" if may_think else self._skip
        return (text + " " * bool(opening and text.endswith(":")) + opening).rstrip(" ")

    def _encode(self, prompt: Prompt, may_think: bool = True) -> _Encoded:
        text = self._text(prompt, may_think)
        chat = self._processor or is_chat_model(self.tokenizer)
        if not (prompt.images and self._processor):
            ids = encode_chat(self.tokenizer, text) if chat else self.tokenizer.encode(text)
            return _Encoded(prompt, text, tuple(ids), {})
        images = [[image.convert("RGB") for image in prompt.images]]
        processed = self._processor(
            text=[text], images=images, add_special_tokens=False, return_tensors="pt"
        ).to(input_device(self.model), self.model.dtype)
        return _Encoded(prompt, text, tuple(processed["input_ids"][0].tolist()), processed)

    def _in_batches(
        self,
        prompts: list[tuple[int, Prompt]],
        size: int,
        room: int,
        run: Callable[[list[_Encoded]], list[Any]],
        closed: bool = False,
    ) -> Results:
        """A prompt with images runs alone; one without `room` for its reply, not at all."""
        waiting: dict[int, _Encoded] = {}
        for count, (i, prompt) in enumerate(prompts, 1):
            encoded = self._encode(prompt, not closed and self._may_think(prompt))
            if len(encoded.ids) + room > self._context:
                yield {i: TOO_LONG}
            elif prompt.images:
                yield {i: run([encoded])[0]}
            else:
                waiting[i] = encoded
            if waiting and (len(waiting) == size or count == len(prompts)):
                yield dict(zip(waiting, run(list(waiting.values())), strict=True))
                waiting = {}

    def _choose(self, prompts: list[Prompt], choices: list[str]) -> Results:
        def run(batch: list[_Encoded]) -> list[Any]:
            questions, tokens = [(each.text, each.ids) for each in batch], 256 * self._batch_size
            with evaluating(self.model):
                shares = choice_probabilities(
                    self.model, self.tokenizer, questions, choices, tokens, batch[0].processed
                )
            return [p.tolist() if np.isfinite(p).all() else BROKEN for p in shares]

        room = max(len(self.tokenizer.encode(choice)) for choice in choices) + 1
        return self._in_batches(
            list(enumerate(prompts)), _QUESTIONS_AT_ONCE, room, run, closed=True
        )

    def _write(self, prompts: list[Prompt], max_new_tokens: int, temperature: float) -> Results:
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "do_sample": bool(temperature)}
        options |= {"temperature": temperature} if temperature else {}
        sharing, ends = shares_prefixes(self.model), self.model.generation_config.eos_token_id

        def reply(prompt: Sequence[int], tokens: list[int]) -> str:
            text = reply_text(self.tokenizer, prompt, tokens)
            return text if np.isin(tokens[-max_new_tokens:], ends).any() else CutOff(text)

        def run(batch: list[_Encoded]) -> list[Any]:
            seed = int.from_bytes(digest(self._identity, [each.prompt for each in batch])[:4])
            rows, given = [each.ids for each in batch], batch[0].processed
            if sharing and len(rows) > 1 and min(map(len, rows)) > 1:
                with evaluating(self.model):
                    given = cache_argument(self.model, prefill(self.model, rows))
            made = generate(self.model, self.tokenizer, rows, seed, **options, **given)
            return [*map(reply, rows, made.tolist())]

        # A batch is cheapest when its prompts begin alike or, failing that, need little padding.
        texts = [*map(self._text, prompts)]
        order = sorted(
            enumerate(prompts), key=lambda x: texts[x[0]] if sharing else -len(texts[x[0]])
        )
        return self._in_batches(order, self._batch_size, max_new_tokens, run)
