"""A reward model that someone else has trained."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from stepdiv.core.scoring import context_length, evaluating, input_device
from stepdiv.estimators.estimator import Estimator
from stepdiv.estimators.models.case import Case, chat
from stepdiv.estimators.models.local import BROKEN, TOO_LONG
from stepdiv.hosts.client import Missing
from stepdiv.hosts.loading import from_pretrained
from stepdiv.hosts.placement import DeviceMap


class RewardModel(Estimator):
    """
    The sigmoid of a sequence classifier's reward for the response so far: a ranking.

    Args:
        name: The model's name or folder. It has one output, or two of which the second is "good".
        device: By default a GPU if there is one.
        device_map: transformers' `device_map`, for a model that one device cannot hold.
        **options: For `from_pretrained`, such as `dtype`.
    """

    name = "reward_model"
    is_probability = False

    def __init__(
        self,
        name: str,
        *,
        device: str | None = None,
        device_map: DeviceMap | None = None,
        **options: Any,
    ) -> None:
        model, lacking = from_pretrained(
            AutoModelForSequenceClassification, name, device, device_map, **options
        )
        if lacking:
            raise ValueError(f"{name} is not a trained reward model: it lacks {lacking[0]}")
        if model.config.num_labels > 2:
            raise ValueError(f"{name} has {model.config.num_labels} outputs, and a reward is one")
        self.model = model
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        if any(case.images for case in cases):
            raise ValueError("a reward model reads text only; for images use Judge or PTrue")
        with evaluating(self.model):
            return [self._reward(case) for case in cases]

    def _reward(self, case: Case) -> float | Missing:
        """One at a time, since classifiers differ in how they find the end of a padded row."""
        *before, reply = messages = chat(case)
        if self.tokenizer.chat_template:
            inputs = self.tokenizer.apply_chat_template(
                messages, return_dict=True, return_tensors="pt"
            )
        else:
            context = "\n".join(message["content"] for message in before)
            inputs = self.tokenizer(context, reply["content"], return_tensors="pt")
        limit = min(context_length(self.model) or torch.inf, self.tokenizer.model_max_length)
        if inputs["input_ids"].shape[1] > limit:
            return TOO_LONG
        logits = self.model(**inputs.to(input_device(self.model))).logits[0].cpu().double()
        reward = logits[0] if len(logits) == 1 else logits[1] - logits[0]
        return reward.sigmoid().item() if reward.isfinite() else BROKEN
