import dataclasses
import pickle
from math import inf, nan

import pytest
import torch
from checking import assert_close, check_stats
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stepdiv
from stepdiv.core.ops.samples import peaked_logits

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


# Under one vector; a ragged run; one block or tile exactly; one entry more; several, ragged
# and aligned.
@pytest.mark.parametrize("width", [1, 2, 7, 300, 4096, 4097, 13001, 13008])
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_float64(on, width, dtype):
    check_stats(on(peaked_logits(2, width), dtype), on)


@pytest.mark.parametrize(("width", "k"), [(151_936, 20), (262_144, 1), (270_000, 2)])
def test_real_widths(on, width, k):
    check_stats(on(peaked_logits(1, width)), on, k=k)


def test_enough_rows_that_none_is_split(on):
    check_stats(on(peaked_logits(32 if on.device == "cpu" else 2500, 8200)), on, k=1)


@pytest.mark.parametrize("temperature", [1e-6, 0.05, 0.7, 3, 1e4])
def test_temperature(on, temperature):
    check_stats(on(peaked_logits(2, 5000)), on, temperature)


@pytest.mark.parametrize("k", [1, 2, 33, 200])
def test_top_k_with_ties(on, k):
    check_stats(on(peaked_logits(1, 9000).round()), on, k=k)


def test_rows_that_strain_float32(on):
    width = 12_000 if on.interpreted else 262_144
    noise = torch.randn(width, generator=torch.Generator().manual_seed(1))
    rows = [noise, noise * 30, noise + 3e4, noise * 1e-3, noise * 1e35]
    rows += [torch.linspace(-3, 3, width), torch.linspace(40, -40, width)]
    check_stats(on(torch.stack(rows)), on, k=2)


@pytest.mark.parametrize("width", [60, 4096, 151_936])
def test_one_outlier_over_a_level_floor(on, width):
    heights = [4.0, 12.0] if on.interpreted and width > 4096 else torch.arange(1, 22, 0.9).tolist()
    logits = torch.zeros(len(heights), width)
    logits[:, 3] = torch.tensor(heights)
    check_stats(on(logits), on, k=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_masked_entries(on, dtype):
    logits = peaked_logits(4, 9000).to(dtype)
    logits[0, ::3] = -inf
    logits[1, :8500] = torch.finfo(dtype).min
    logits[2, 100:] = torch.finfo(dtype).min
    logits[3, 3:] = -inf
    check_stats(on(logits), on, temperature=2.0)
    check_stats(on(logits).float(), on, temperature=1e5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_broken_rows_are_nan_and_alone(on, dtype):
    logits = peaked_logits(6, 5000)
    logits[1, 4500], logits[2, 7], logits[3] = nan, inf, -inf
    logits[4, 4096:] = -inf
    logits[4, 4999] = nan
    result = check_stats(on(logits, dtype), on)
    assert result.entropy.isnan().tolist() == [False, True, True, True, True, False]


@pytest.mark.parametrize(
    ("values", "dtype", "entropy", "self_certainty"),
    [
        ([0, 0, -inf], torch.float32, 0.693147, 0),
        ([65504, -65504], torch.float16, 0, 0),
        ([-inf] * 50_000 + [1.5] + [-inf] * 49_999, torch.float32, 0, 0),
        ([0] * 151_936, torch.float32, 11.931215, 0),
        ([30, 20], torch.bfloat16, 4.99378e-4, 4.306898),
        ([1.0986123, 0], torch.float32, 0.562335, 0.143841),
    ],
    ids=["masked", "fp16-limits", "one-unmasked", "uniform", "bf16-peak", "three-to-one"],
)
def test_known_values(on, values, dtype, entropy, self_certainty):
    logits = on(values, dtype)
    assert_close(stepdiv.entropy(logits, backend=on.backend), entropy)
    assert_close(stepdiv.self_certainty(logits, backend=on.backend), self_certainty)


def test_known_top_k(on):
    logits = on([[0.9, 0.1], [0.5, 0.5]]).log()
    stats = stepdiv.token_stats(logits, confidence_k=2, backend=on.backend)
    assert_close(stats.top_k_confidence, [1.203973, 0.693147])
    assert_close(stats.margin, [0.8, 0])


def test_logprob_of_padding_and_of_a_masked_token(on):
    stats = stepdiv.token_stats(on([[0, 0, -inf]] * 3), on([-100, 2, 1]), backend=on.backend)
    assert_close(stats.logprob, [0, -inf, -0.693147])


def test_what_was_not_asked_for_is_none():
    stats = stepdiv.token_stats(torch.zeros(3))
    assert stats.logprob is None
    assert stats.top_k_confidence is None


def test_subnormal_halves(on):
    check_stats(on(torch.arange(-40, 40) * 2.0**-24, torch.float16), on, temperature=1e-6)


VIEWS = {
    "padded": lambda x: x.index_fill(-1, torch.arange(290, 300, device=x.device), 1e4)[..., :290],
    "transposed": lambda x: x.transpose(0, 1),
    "all-but-last": lambda x: x[:, :-1],
    "last": lambda x: x[:, -1],
    "every-other": lambda x: x[..., 1::2],
    "column-major": lambda x: x[0, :, :4].T,
    "expanded": lambda x: x[:1].expand(2, 3, 300),
    "one-row": lambda x: x[1, 1],
    "no-rows": lambda x: x[:, :0],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_views(on, view, dtype):
    check_stats(VIEWS[view](on(peaked_logits(2, 3, 300), dtype)), on, k=1)


ENTRIES = st.floats(-100, 100, width=32) | st.sampled_from([-inf, -65504.0, -65500.0, 0.0, 3e4])


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ENTRIES, min_size=1, max_size=40), st.floats(0.1, 5), st.integers(1, 6))
def test_any_short_row(on, values, temperature, k):
    check_stats(on(values, torch.float32), on, temperature, k)


@pytest.mark.slow
def test_more_than_two_to_the_31_entries(on):
    if on.interpreted:
        pytest.skip("this would take hours off a GPU")
    logits = torch.zeros(14_200, 151_936, dtype=torch.bfloat16, device=on.device)
    logits[-1, 5] = 100
    assert_close(stepdiv.entropy(logits, backend=on.backend), [11.931215] * 14_199 + [0])


def test_a_result_is_an_ordinary_dataclass():
    def stats():
        return stepdiv.token_stats(torch.zeros(2))

    assert dataclasses.asdict(stats())["entropy"] == pickle.loads(pickle.dumps(stats())).entropy
    assert "entropy=tensor(0.6931)" in repr(dataclasses.replace(stats(), margin=None))
    assert not hasattr(stats(), "kl")
