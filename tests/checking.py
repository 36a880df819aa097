"""Comparisons with float64, at the documented tolerance."""

import numpy as np
import torch

import stepdiv
from stepdiv.core.ops import reference


def assert_close(got, want, name=""):
    got = got.cpu().numpy() if isinstance(got, torch.Tensor) else np.asarray(got)
    assert got.shape == np.shape(want), name
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, equal_nan=True, err_msg=name)


def assert_fields(result, expected):
    for name, want in expected.items():
        assert getattr(result, name).dtype == torch.float32
        assert_close(getattr(result, name), want, name)


def check_stats(logits, on, temperature=1.0, k=5):
    random = torch.Generator().manual_seed(0)
    tokens = on(torch.randint(logits.shape[-1], logits.shape[:-1], generator=random))
    result = stepdiv.token_stats(
        logits, tokens, temperature=temperature, confidence_k=k, backend=on.backend
    )
    assert_fields(result, reference.token_stats(logits, tokens, temperature, k))
    return result


def check_divergences(p, q, on, measures=None, **options):
    result = stepdiv.divergences(p, q, measures=measures, backend=on.backend, **options)
    expected = reference.divergences(p, q, **options)
    assert_fields(result, {name: expected.pop(name) for name in measures or list(expected)})
    assert all(getattr(result, name) is None for name in expected)
    return result
