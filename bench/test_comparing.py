"""`compare` on one long text, beside the same KL from both models' whole logits."""

import copy
from functools import partial

import made_up
import peers
import pytest
import torch
from memory import peak_mb
from racing import Whole
from sizes import DEVICE, GPU, HEADLINE, TINY
from test_linear import memory_is_given_back  # noqa: F401

import stepdiv

# Plain PyTorch needs over 20 GB for 8,192 tokens, so a CPU runs it on the shorter text alone.
LENGTHS = [64] if TINY else [2048, 8192]


@pytest.fixture(scope="module")
def models():
    """On a CPU the body is tiny, since only the heads and the logits are being compared."""
    small = {"hidden_size": 56, "intermediate_size": 64, "num_hidden_layers": 1}
    model = made_up.qwen_7b_shape(vocab_size=HEADLINE, **({} if GPU and not TINY else small))
    model = model if GPU else model.float()
    other = copy.deepcopy(model)
    other.lm_head.weight.data.mul_(1.1)
    return ("Qwen2.5-7B's shape" if GPU else "a body of one layer"), model, other


@pytest.mark.headline
@pytest.mark.parametrize("length", LENGTHS)
def test_compare(race, models, length):
    name, model, other = models
    ids = torch.randint(HEADLINE, (1, length + 1), generator=torch.Generator().manual_seed(0))
    tokenizer, means = made_up.tokenizer_of(HEADLINE), []

    def ours(size=length):
        return stepdiv.compare(model, other, tokenizer, ids[:, :1], ids[:, 1 : size + 1]).kl

    @torch.no_grad()
    def plain(size=length):
        p, q = (side(ids[:, :size].to(DEVICE), use_cache=False).logits for side in (model, other))
        return peers.kl(p, q)["kl"].mean().item()

    def enter(work):
        work(8)
        peak = peak_mb(lambda: means.append(work()))
        assert means[-1] == pytest.approx(means[0], rel=0.01)
        return Whole(work, peak_mb=peak)

    theirs = {"eager": partial(enter, plain)} if GPU or length <= 2048 else {}
    case = {"op": "compare", "model": name, "width": HEADLINE, "rows": length}
    race({"stepdiv": partial(enter, ours)}, theirs, rounds=3 if GPU else 1, **case)
