"""One of two ranks. test_sharding.py gives it its rank, and the file through which they meet."""

import copy
import sys

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import stepdiv

RANK, V = int(sys.argv[1]), 37  # which two ranks cannot share evenly
torch.manual_seed(0)
HIDDEN, WEIGHT, BIAS = torch.randn(2, 5, 8), torch.randn(V, 8), torch.randn(V)
IDS = torch.randint(V, (5, 3))


def our_loss(hidden, weight, bias):
    entropy = stepdiv.linear_token_stats(hidden, weight, bias=bias).entropy
    logprobs = stepdiv.linear_logprobs(hidden, weight, IDS, bias=bias)
    kl = stepdiv.linear_divergences(hidden, weight, hidden / 2, weight, p_bias=bias).kl
    return entropy.mean() + logprobs.mean() + kl.mean()


def exact_loss(hidden, weight, bias):
    log_p, log_q = (
        (hidden @ weight.T + bias).log_softmax(-1),
        (hidden / 2 @ weight.T).log_softmax(-1),
    )
    return log_p.gather(-1, IDS).mean() - (log_p.exp() * log_q).sum(-1).mean()


def assert_close(got, want):
    got = got.full_tensor() if hasattr(got, "full_tensor") else got
    torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=1e-5)


def check_head(mesh, placements, batches):
    """Rank r takes the batch `batches[r]`."""
    head = [distribute_tensor(x, mesh, placements).requires_grad_() for x in (WEIGHT, BIAS)]
    hidden = HIDDEN[batches[RANK]].clone().requires_grad_()
    (loss := our_loss(hidden, *head)).backward()
    states, *exact = (x.double().requires_grad_() for x in (HIDDEN[batches], WEIGHT, BIAS))
    losses = torch.stack([exact_loss(rows, *exact) for rows in states])
    losses.mean().backward()
    assert_close(loss, losses[RANK])
    assert_close(hidden.grad, 2 * states.grad[RANK])
    for sharded, whole in zip(head, exact, strict=True):
        assert sharded.grad.placements == sharded.placements
        assert_close(sharded.grad, whole.grad)


def check_fsdp(mesh):
    """The head's gradient is scaled as FSDP scales the body's, also where they share a weight."""
    body, head = torch.nn.Embedding(V, 8), torch.nn.Linear(8, V)
    tokens = torch.randint(V, (2, 5))
    exact_body, exact_head = (copy.deepcopy(x).double() for x in (body, head))
    for module in (body, head):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    for weight, exact in ((head, exact_head), (body, exact_body)):
        our_loss(body(tokens[RANK]), weight.weight, head.bias).backward()
        losses = [exact_loss(exact_body(row), exact.weight, exact_head.bias) for row in tokens]
        (sum(losses) / 2).backward()
        for module, whole in ((body, exact_body), (head, exact_head)):
            assert_close(module.weight.grad, whole.weight.grad)


def check_refusals(mesh):
    plain = HIDDEN[0] @ WEIGHT.T
    logits = distribute_tensor(plain, mesh, [Shard(1)])
    hidden, ids, ones = (
        distribute_tensor(x, mesh, [Replicate()]) for x in (HIDDEN[0], IDS, torch.ones(5))
    )
    calls = [
        ("logits", lambda: stepdiv.entropy(logits)),
        ("logits", lambda: stepdiv.logprobs(logits, IDS)),
        ("logits", lambda: stepdiv.pairwise_divergences(logits)),
        ("q_logits", lambda: stepdiv.divergences(plain, logits)),
        ("hidden", lambda: stepdiv.linear_logprobs(hidden, WEIGHT, IDS)),
        ("ids", lambda: stepdiv.linear_logprobs(HIDDEN[0], WEIGHT, ids)),
        ("tokens", lambda: stepdiv.token_stats(plain, ids[:, 0])),
        ("mask", lambda: stepdiv.entropy(plain, mask=ones.bool())),
        ("temperature", lambda: stepdiv.entropy(plain, temperature=ones)),
    ]
    for name, call in calls:
        with pytest.raises(TypeError, match=rf"pass {name}\.full_tensor\(\)"):
            call()
    assert torch.equal(stepdiv.entropy(logits.full_tensor()), stepdiv.entropy(plain))


distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=RANK, world_size=2)
line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2, 1))
check_head(line, [Shard(0)], [0, 1])  # data parallel
check_head(line, [Shard(0)], [0, 0])  # tensor parallel
check_head(grid, [Replicate(), Shard(0)], [0, 1])  # hybrid sharding
check_fsdp(line)
check_refusals(line)
distributed.destroy_process_group()
print("checked")
