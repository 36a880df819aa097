"""`compare` and its reference, against both models' whole logits in float64."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import real
import tiny
import torch
import toy
from remote import Accelerator

import stepdiv
from stepdiv.core.ops import reference
from stepdiv.core.scoring import ModelReader, split_model

PROMPTS = ["2+2?", "Count up.", "a", "Say b:", "Why?", "Hm"]
RESPONSES = ["It is\n4", "1\n2 3\nfour five", "b", "b b b\nb", "As 7 > 3.\nSo.", "x\ny\nz"]
STORED = Path(__file__).parent / "files" / "reference-v1"
KINDS = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "phi": {},  # whose head has a bias
    "t5": {},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(split_model, "LOGITS_AT_ONCE", 5000)


def compare(model, other, **options):
    return stepdiv.compare(model, other, tiny.tokenizer(), PROMPTS, RESPONSES, **options)


def save(model, path, texts=6, **options):
    tokenizer = tiny.tokenizer()
    stepdiv.save_reference(model, tokenizer, PROMPTS[:texts], RESPONSES[:texts], path, **options)


@torch.no_grad()
def logits_of(model, prompt, ids):
    prompt, ids = (torch.as_tensor(x, device=model.device)[None] for x in (prompt, ids))
    if model.config.is_encoder_decoder:
        return model(prompt, labels=ids).logits[0].cpu()
    return model(torch.cat([prompt, ids], 1)).logits[0, prompt.shape[1] - 1 : -1].cpu()


def assert_right(compared, model, other, other_prompts=None, width=None, atol=2e-5):
    every = []
    for i, trace in enumerate(compared.traces):
        prompt = toy.encode(other_prompts[i]) if other_prompts else trace.prompt_ids
        p = logits_of(model, trace.prompt_ids, trace.token_ids)
        q = logits_of(other, prompt, trace.token_ids)
        expected = reference.divergences(p[:, :width], q[:, :width])
        expected = {name: expected[name] for name in ("kl", "reverse_kl", "js", "hellinger")}
        own, theirs = (x.double().log_softmax(-1)[range(len(x)), trace.token_ids] for x in (p, q))
        expected["logprob"] = theirs.numpy()
        expected["same_top"] = (p[:, :width].argmax(-1) == q[:, :width].argmax(-1)).numpy()
        for name, values in expected.items():
            np.testing.assert_allclose(trace.tokens[f"compare/{name}"], values, 1e-4, atol)
            means = [values[trace.tokens["step"] == step].mean() for step in range(trace.n_steps)]
            np.testing.assert_allclose(trace.steps[f"compare/{name}"], means, 1e-4, atol)
        every.append([expected["kl"], expected["same_top"], own, theirs])
    kl, same, own, theirs = np.concatenate(every, 1)
    assert compared.kl == pytest.approx(kl.mean(), 1e-4) and kl.mean() > 1e-4
    assert compared.same_top == pytest.approx(same.mean())
    assert compared.perplexity == pytest.approx(np.exp(-own.mean()), 1e-4)
    assert compared.other_perplexity == pytest.approx(np.exp(-theirs.mean()), 1e-4)
    percentiles = {at: np.percentile(kl, at) for at in (50, 90, 99, 99.9, 100)}
    assert compared.kl_percentiles == pytest.approx(percentiles, 1e-4, atol)


@pytest.mark.parametrize("kind", KINDS)
def test_two_models_and_their_reference(kind, tmp_path):
    model, other = (tiny.model(kind, seed, **KINDS[kind]) for seed in (0, 1))
    if kind == "phi":
        model.lm_head.bias.data.normal_()
    assert_right(compare(model, other, batch_size=4), model, other)
    save(model, tmp_path, batch_size=4)
    assert_right(stepdiv.compare(tmp_path, other, tiny.tokenizer(), batch_size=3), model, other)


def test_the_traces_are_those_of_score_and_can_be_stored(tmp_path):
    model, other = tiny.model(), tiny.model(seed=1)
    compared = compare(model, other, steps=2, hidden_states=True)
    scored = stepdiv.score(model, tiny.tokenizer(), PROMPTS, RESPONSES, steps=2, hidden_states=True)
    for trace, plain in zip(compared.traces, scored, strict=True):
        for table in ("tokens", "steps", "csd", "sfc"):
            for name, values in getattr(plain, table).items():
                np.testing.assert_array_equal(getattr(trace, table)[name], values)
    stepdiv.save(compared.traces, tmp_path / "traces")
    assert stepdiv.Comparison(stepdiv.load(tmp_path / "traces")).summary() == compared.summary()


def test_a_real_model_against_its_rounded_weights(tmp_path):
    model, tokenizer = real.load()
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data = (weight.data * 32).round() / 32
    texts = ["The capital of France is"], [" Paris.\nIt lies on the Seine."]
    compared = stepdiv.compare(model, other, tokenizer, *texts)
    assert_right(compared, model, other, atol=1e-4)
    (trace,) = compared.traces
    tops = logits_of(other, trace.prompt_ids, trace.token_ids).argmax(-1)
    assert trace.tokens["compare/top_token"] == [tokenizer.decode(top) for top in tops]


def test_one_model_after_two_prompts(tmp_path):
    model, longer = tiny.model(), [f"Read this. {prompt}" for prompt in PROMPTS]
    assert_right(compare(model, model, other_prompts=longer), model, model, longer)
    save(model, tmp_path)
    compared = stepdiv.compare(tmp_path, model, tiny.tokenizer(), other_prompts=longer)
    assert_right(compared, model, model, longer)
    assert compare(model, model).kl == 0
    with pytest.raises(ValueError, match="2 other_prompts for 6"):
        compare(model, model, other_prompts=longer[:2])


def lora(**options):
    return peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)


@pytest.mark.filterwarnings("ignore:.*(embedding|peft_config|multiple adapters)")
def test_an_adapter_against_the_base_that_it_shares(tmp_path):
    untouched, base = tiny.model(), tiny.model()
    adapted = peft.get_peft_model(base, lora(modules_to_save=["lm_head"]))
    base.lm_head.modules_to_save["default"].weight.data.mul_(1.2)
    adapted.requires_grad_(False)
    assert_right(compare(base, adapted), untouched, adapted)
    assert_right(compare(adapted, base), adapted, untouched)
    assert_right(compare(adapted, None), adapted, untouched)
    assert not any(weight.requires_grad for weight in adapted.parameters())
    save(adapted, tmp_path)
    assert_right(stepdiv.compare(tmp_path, untouched, tiny.tokenizer()), adapted, untouched)
    with pytest.raises(ValueError, match="disable_adapter"):
        stepdiv.compare(tmp_path, base, tiny.tokenizer())
    with pytest.raises(ValueError, match="disable_adapter"):
        save(base, tmp_path / "base")
    with adapted.disable_adapter():
        save(base, tmp_path / "base")
    assert_right(stepdiv.compare(tmp_path / "base", adapted, tiny.tokenizer()), untouched, adapted)
    with pytest.raises(ValueError, match="wrap the same base"):
        compare(adapted, peft.get_peft_model(base, lora(), "second"))


def test_an_adapter_that_transformers_loaded():
    model = tiny.model()
    with pytest.raises(ValueError, match="model has none on"):
        compare(model, None)
    model.add_adapter(lora())
    assert_right(compare(model, None), model, tiny.model())


class Int8Head(torch.nn.Module):
    def __init__(self, head, rounds_its_input):
        super().__init__()
        self.scale = head.weight.detach().abs().amax(1) / 127
        self.packed = (head.weight.detach() / self.scale[:, None]).round().to(torch.int8)
        self.rounds_its_input = rounds_its_input

    def forward(self, states):
        states = (states * 4).round() / 4 if self.rounds_its_input else states
        return states @ self.packed.T.to(states.dtype) * self.scale


@pytest.mark.parametrize("rounds_its_input", [False, True])
def test_a_head_that_is_no_plain_matrix(rounds_its_input, tmp_path):
    model, quantised = tiny.model(seed=1), tiny.model()
    quantised.lm_head = Int8Head(quantised.lm_head, rounds_its_input)
    assert_right(compare(model, quantised, batch_size=1), model, quantised)
    if rounds_its_input:
        with pytest.raises(ValueError, match="cannot be stored"):
            save(quantised, tmp_path)
    else:
        save(quantised, tmp_path)
        assert_right(stepdiv.compare(tmp_path, model, tiny.tokenizer()), quantised, model)


def test_models_on_two_devices(monkeypatch):
    model, other = tiny.model(), tiny.model(seed=1)
    expected, head = compare(model, other), ModelReader.head

    def elsewhere(reader, states):
        logits = head(reader, states)
        return logits.to("meta") if reader.model is other else logits

    monkeypatch.setattr(ModelReader, "head", elsewhere)
    with Accelerator() as device:
        assert compare(model, other).kl == pytest.approx(expected.kl, 1e-6)
    assert 0 < max(device.downloads) <= split_model.LOGITS_AT_ONCE


def test_heads_that_differ_in_padding_and_vocabularies_that_differ(tmp_path):
    model, padded = tiny.model(), tiny.model(seed=1, vocab_size=384)
    size = min(300, len(tiny.tokenizer()))
    assert_right(compare(model, padded), model, padded, width=size)
    assert_right(compare(padded, model), padded, model, width=size)
    with pytest.raises(ValueError, match=r"different vocabularies.* 300 and 1,000 entries"):
        compare(model, tiny.model(vocab_size=1000))

    model.save_pretrained(tmp_path)
    real.load()[1].save_pretrained(tmp_path)
    stranger = type(model).from_pretrained(tmp_path)
    for pair in ((model, stranger), (stranger, model)):
        with pytest.raises(ValueError, match=r"different vocabularies.*: token \d+ is"):
            compare(*pair)


def test_broken_logits_make_no_figure():
    model, other = tiny.model(), tiny.model(seed=1)
    other.model.embed_tokens.weight.data[toy.encode("f")] = torch.nan
    compared = compare(model, other, batch_size=1)
    assert compared.broken > 0 and np.isnan(compared.worst_steps[0].kl)
    assert np.isnan([compared.kl, *compared.kl_interval, compared.same_top]).all()
    assert f"the logits of {compared.broken} are broken" in str(compared)


def test_the_summary_and_its_parts():
    model = tiny.model()
    compared = compare(model, tiny.model(seed=1), exclude="five")
    traces, (low, high) = compared.traces, compared.kl_interval
    kl = [trace.tokens["compare/kl"][trace.tokens["included"]] for trace in traces]
    assert compared.tokens == sum(map(len, kl)) < sum(trace.n_tokens for trace in traces)
    assert min(map(np.mean, kl)) < low < compared.kl < high < max(map(np.mean, kl))
    assert stepdiv.Comparison(traces[:4]).kl_interval == (0, np.inf)
    worst = compared.worst_steps[0]
    assert worst.kl == max(trace.steps["compare/kl"].max() for trace in traces)
    assert traces[worst.trace].steps["text"][worst.step] == worst.text
    assert f"{compared.kl:.4g} ({low:.3g} to {high:.3g})" in str(compared)

    for i, trace in enumerate(traces):
        trace.meta["level"] = 10 if i < 2 else 9
    traces[0].steps["thinking"][0] = True
    first_step = traces[0].steps["length"][0]
    digits = np.concatenate(
        [t.tokens["compare/kl"][[x.strip().isdigit() for x in t.tokens["text"]]] for t in traces]
    )
    for by, name, values in [
        ("position", "0", [own[0] for own in kl]),
        ("token_class", "numbers", digits),
        ("thinking", "thinking", kl[0][:first_step]),
        ("level", "9", np.concatenate(kl[2:])),
    ]:
        parts = compared.split(by)
        assert parts[0][:3] == (name, len(values), pytest.approx(np.mean(values), 1e-6))
        assert sum(x.tokens * x.kl for x in parts) == pytest.approx(compared.tokens * compared.kl)
    with pytest.raises(ValueError, match="'level'"):
        compared.split("levle")

    same = compare(model, model, exclude="five")
    assert compared.minus(same) == pytest.approx((compared.kl, low, high))
    assert compared.minus(compared) == (0, 0, 0)
    with pytest.raises(ValueError, match="not of the same texts"):
        compared.minus(stepdiv.Comparison(traces[:5]))


def test_a_reference_keeps_every_form_of_response_and_bfloat16(tmp_path):
    model, other, tokenizer = tiny.model().bfloat16(), tiny.model(seed=1), tiny.tokenizer()
    roles = ("assistant", "user", "assistant")
    turns = [{"role": role, "content": f"Turn {i}."} for i, role in enumerate(roles)]
    prompts = [[{"role": "user", "content": "Hi"}], "a", "a", "a", "a"]
    responses = [turns, ["b\n", "c\nd"], ["b\nc\n", "d"], toy.encode("e f"), ""]
    stepdiv.save_reference(model, tokenizer, prompts, responses, tmp_path, batch_size=1)
    stored = stepdiv.compare(tmp_path, other, tokenizer, batch_size=1)
    live = stepdiv.compare(model, other, tokenizer, prompts, responses, batch_size=1)
    assert stored.summary() == live.summary()
    for pair in zip(stored.traces, live.traces, strict=True):
        toy.assert_same(*pair)


def test_saving_goes_on_where_it_stopped_and_never_mixes(tmp_path):
    model, other, passes = tiny.model(), tiny.model(seed=1), []

    def stop_at_the_third(*_):
        passes.append(1)
        if len(passes) == 3:
            raise KeyboardInterrupt

    model.model.register_forward_pre_hook(stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        save(model, tmp_path, 5, batch_size=1)
    with pytest.raises(ValueError, match="unfinished"):
        stepdiv.compare(tmp_path, other, tiny.tokenizer())
    save(model, tmp_path, batch_size=1)
    assert len(passes) == 7
    assert_right(stepdiv.compare(tmp_path, other, tiny.tokenizer()), model, other)
    tuned = tiny.model()
    tuned.model.embed_tokens.weight.data[5, 3] += 0.1
    with pytest.raises(ValueError, match="another model"):
        save(tuned, tmp_path)
    with pytest.raises(ValueError, match="other texts"):
        stepdiv.save_reference(model, tiny.tokenizer(), ["a"], ["c"], tmp_path)
    with pytest.raises(ValueError, match="not among the texts"):
        stepdiv.compare(tmp_path, other, tiny.tokenizer(), ["a"], ["c"])
    with pytest.raises(ValueError, match="made with the tokenizer"):
        stepdiv.compare(tmp_path, other, real.load()[1])


def test_a_reference_of_version_1(tmp_path):
    model, other = tiny.counted(), tiny.model(seed=1)
    compared = stepdiv.compare(STORED, other, tiny.tokenizer())
    assert [trace.text for trace in compared.traces] == RESPONSES[:2]
    assert_right(compared, model, other)

    folder = shutil.copytree(STORED, tmp_path / "copy")
    for file in folder.glob("*.safetensors"):
        whole = file.read_bytes()
        file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(ValueError, match="checksum"):
            stepdiv.compare(folder, other, tiny.tokenizer())
        file.write_bytes(whole)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(ValueError, match="upgrade stepdiv"):
        stepdiv.compare(folder, other, tiny.tokenizer())
