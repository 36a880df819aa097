"""Models and tokenizers whose ways would give silently wrong numbers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mistral_common
import numpy as np
import peft
import pytest
import real
import tiny
import torch
import toy
import transformers
from tokenizers import processors

import stepdiv
from stepdiv.core.scoring import encode_prompt, split_model, tokenize
from stepdiv.hosts.loading import load_model

PROMPT, TEXT = "Sum?", "One\ntwo and\nthree"
MISTRAL = Path(mistral_common.__file__).parent / "data"


def scored(model, prompts=(PROMPT,), texts=(TEXT,), **options):
    return stepdiv.score(model, tiny.tokenizer(), list(prompts), list(texts), **options)


def assert_as_generated(model, length=12, **options):
    ids = torch.tensor([tiny.tokenizer().encode(PROMPT)])
    made = model.generate(
        input_ids=ids, max_new_tokens=length, min_new_tokens=length, **real.ORACLE
    )
    (trace,) = scored(model, texts=[made.sequences[0, ids.shape[1] :]], **options)
    toy.assert_numbers(trace, torch.cat(made.logits))
    return trace


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
    ],
)
def test_a_capped_or_scaled_head_takes_one_pass(kind, more, monkeypatch):
    model, passes = tiny.model(kind, **more), []
    monkeypatch.setattr(split_model, "LOGITS_AT_ONCE", 600)
    assert_as_generated(model)
    model.register_forward_hook(lambda *_: passes.append(1))
    scored(model)
    assert len(passes) == 1


def test_a_head_that_the_config_does_not_explain():
    model = tiny.model()
    model.register_forward_hook(
        lambda _, given, output: type(output)(**{**output, "logits": output.logits / 2})
    )
    assert_as_generated(model)


def test_longrope_does_not_depend_on_the_batch():
    factors = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    sizes = {"original_max_position_embeddings": 24, "max_position_embeddings": 96}
    model = tiny.model("phi3", rope_scaling=factors, **sizes)
    short = assert_as_generated(model, answer_probe=True)
    both = scored(model, [PROMPT] * 2, [short.token_ids, [*short.token_ids, *range(40)]])
    for trace in both:
        np.testing.assert_allclose(trace.tokens["entropy"][:12], short.tokens["entropy"], atol=1e-5)
    ids = torch.tensor([[*both[1].prompt_ids, *both[1].token_ids[:-1]]])
    last = stepdiv.entropy(model(ids).logits[0, -1]).item()
    assert both[1].tokens["entropy"][-1] == pytest.approx(last, abs=1e-5)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("tuning", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_shift_nothing(tuning):
    model = peft.get_peft_model(tiny.model(), tuning(task_type="CAUSAL_LM", num_virtual_tokens=3))
    (trace,) = scored(model.eval(), hidden_states=True, answer_probe=True)
    ids = torch.tensor([[*trace.prompt_ids, *trace.token_ids]])
    toy.assert_numbers(trace, model(input_ids=ids).logits[0, -trace.n_tokens - 1 : -1].detach())


def test_hidden_states_of_gemma_3n():
    sizes = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    layers = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
    model = tiny.model(
        "gemma3n_text", layer_types=["sliding_attention", "full_attention"], **sizes, **layers
    )
    trace = assert_as_generated(model, hidden_states=True)
    assert trace.steps["hidden"].shape == (trace.n_steps, 32)


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_gives_the_same(whole):
    model = tiny.model()
    (expected,) = scored(model, hidden_states=True)
    if whole:
        model = torch.compile(model, backend="eager")
    else:
        model.forward = torch.compile(model.forward, backend="eager")
    toy.assert_same(scored(model, hidden_states=True)[0], expected)


def test_a_vision_model_loads_and_an_image_is_never_left_out(tmp_path):
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    config = transformers.Qwen3VLConfig(
        text_config=tiny.SIZES | {"vocab_size": 300, "rope_scaling": rope},
        vision_config=vision | {"out_hidden_size": 32, "deepstack_visual_indexes": []},
        image_token_id=299,
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model, _ = load_model(str(tmp_path), "cpu")
    assert_as_generated(model, answer_probe=True, hidden_states=True)
    with pytest.raises(ValueError, match=r"image tokens.*stepdiv\.record"):
        scored(model, [[5, 299, 6]])


def test_one_bos():
    tokenizer = transformers.AutoTokenizer.from_pretrained(real.SMOL)
    bos = tokenizer.bos_token, tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos[0]} $A", special_tokens=[bos]
    )
    for prompt in ("Hi", f"{bos[0]}Hi"):
        assert encode_prompt(tokenizer, prompt, {}).count(bos[1]) == 1


def spelled(tokenizer, prompt, response, **options):
    ids = tokenize(tokenizer, prompt, response, {}, **options).response
    return "".join(tokenizer.convert_ids_to_tokens(ids))


def test_sentencepiece_adds_no_space_to_a_response():
    tokenizer = transformers.AutoTokenizer.from_pretrained(real.T5)
    assert spelled(tokenizer, "3+4=", "7 in all") == "7▁in▁all"
    assert (
        spelled(tokenizer, "3+4=", " 7") == spelled(tokenizer, "3+4=", "7", continues=False) == "▁7"
    )
    tokenizer.chat_template = "{% for m in messages %} {{ m.content }}:{% endfor %}"
    assert spelled(tokenizer, [{"role": "user", "content": "Sum"}], "7") == "▁7"


@pytest.mark.skipif(transformers.__version__ < "5", reason="the class has another name there")
@pytest.mark.parametrize(
    "file", ["tekken_240911.json", "mistral_instruct_tokenizer_241114.model.v7"]
)
def test_mistrals_own_tokenizer(file):
    tokenizer = transformers.MistralCommonBackend(MISTRAL / file)
    model = tiny.model(vocab_size=len(tokenizer))
    texts = ["Où?", "Là 😀\nbas", "Sûr?", "Oui 7"]
    chat = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    one, both = stepdiv.score(model, tokenizer, [chat[:1]] * 2, [texts[1], chat[1:]])
    expected = tokenizer.apply_chat_template(chat, continue_final_message=True, return_dict=False)
    assert [*both.prompt_ids, *both.token_ids] == expected
    assert [*one.prompt_ids, *one.token_ids] == expected[: len(one.prompt_ids) + one.n_tokens]
    assert (one.steps["text"], both.answer) == (["Là 😀\n", "bas"], "7")


def test_threads_get_their_own_numbers_also_beside_generate():
    model = tiny.model("gemma2", attention_dropout=0.5)
    texts, ids = [TEXT, "Four\nfive"], torch.tensor([[5, 6, 7]])
    jobs = [lambda text=text: scored(model, texts=[text], hidden_states=True)[0] for text in texts]
    jobs.append(lambda: model.generate(ids, max_new_tokens=1, **real.ORACLE).logits[0])
    alone, together = [job() for job in jobs], threading.Barrier(3, timeout=60)
    # All three are inside the model at once, with every hook in place.
    for module in (model.model.layers[0], model.model.norm):
        module.register_forward_hook(lambda *_: together.wait() * 0 or None)
    with ThreadPoolExecutor(3) as pool:
        *traces, logits = pool.map(lambda job: job(), jobs)
    for found, expected in zip(traces, alone, strict=False):
        toy.assert_same(found, expected)
    assert torch.equal(logits, alone[2])
