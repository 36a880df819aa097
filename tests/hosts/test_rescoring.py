"""The ways of decoding that `record` scores again, against a plain pass over what they return."""

import pytest
import real
import tiny
import torch
import toy
import transformers
from stepping import assert_steps

import stepdiv

PROMPTS = ["a b c a b c a", "One\nTwo\nOne\n"]
BATCHES = pytest.mark.skipif(
    not hasattr(transformers, "ContinuousBatchingConfig"), reason="needs a newer transformers"
)


@torch.no_grad()
def assert_as_a_plain_pass(trace, model):
    prompt, ids = (
        torch.tensor(x, device=model.device)[None] for x in (trace.prompt_ids, trace.token_ids)
    )
    if model.config.is_encoder_decoder:
        logits = model(prompt, labels=ids).logits[0]
    else:
        logits = model(torch.cat([prompt, ids], 1)).logits[0, prompt.shape[1] - 1 : -1]
    log_p = logits.double().log_softmax(-1).cpu()
    assert trace.tokens["entropy"] == pytest.approx(-(log_p.exp() * log_p).sum(-1), abs=1e-3)
    assert trace.tokens["logprob"] == pytest.approx(
        log_p[range(len(log_p)), ids[0].cpu()], abs=1e-3
    )


def recorded(model, tokenizer, **arguments):
    """The traces and the output, which is checked to be what it is without a recording."""
    steps = []
    torch.manual_seed(0)
    with stepdiv.record(model, tokenizer, on_step=steps.append) as recording:
        output = model.generate(**arguments)
    torch.manual_seed(0)
    assert torch.equal(output, model.generate(**arguments))
    assert_steps(steps, recording.traces)
    for trace in recording.traces:
        assert_as_a_plain_pass(trace, model)
    return recording.traces, output


@pytest.mark.parametrize("mode", ["beams", "lookup", "assisted"])
def test_a_real_model(mode):
    model, tokenizer = real.load()
    options = {
        "beams": {"num_beams": 2},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assisted": {"assistant_model": model},
    }
    inputs = real.inputs(PROMPTS[:1])
    (trace,), output = recorded(model, tokenizer, **inputs, **options[mode], max_new_tokens=5)
    assert [*trace.prompt_ids, *trace.token_ids] == output[0].tolist()
    assert trace.finish_reason == "length"


def padded(kind="llama"):
    side = "right" if kind == "t5" else "left"
    return tiny.tokenizer()(PROMPTS, return_tensors="pt", padding=True, padding_side=side)


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("pads_with_the_end", [False, True])
@pytest.mark.parametrize("ending", ["token", "criterion"])
def test_beams_that_end_early(kind, pads_with_the_end, ending):
    model, inputs = tiny.model(kind), padded(kind)
    inputs.pop("token_type_ids", None)  # transformers 4 adds them, and generate refuses them
    start = 1 if kind == "t5" else inputs.input_ids.shape[1]
    options = {
        "num_beams": 3,
        "num_return_sequences": 2,
        "max_new_tokens": 6,
        "length_penalty": 0.0,
    }
    last = model.generate(**inputs, **options)[0, start + 2].item()
    end = last if ending == "token" else tiny.tokenizer().eos_token_id
    options |= {"eos_token_id": end, "pad_token_id": end if pads_with_the_end else 7}
    if ending == "criterion":
        options["stopping_criteria"] = [lambda ids, scores: ids[:, -1] == last]
    traces, output = recorded(model, tiny.tokenizer(), **inputs, **options)
    assert [(trace.prompt, trace.sample) for trace in traces] == [
        (prompt, sample) for prompt in PROMPTS for sample in (0, 1)
    ]
    for trace, row in zip(traces, output[:, start:].tolist(), strict=True):
        ended = last in row
        assert trace.token_ids.tolist() == (row[: row.index(last) + 1] if ended else row)
        reason = "stop" if ending == "token" else ending
        assert trace.finish_reason == (reason if ended else "length")
    assert traces[0].n_tokens < 6 and traces[0].settings["sampling"]["num_beams"] == 3


def test_beams_end_at_a_stop_string():
    model, tokenizer = real.load()
    inputs = real.inputs(["One, two, three, one, two, three, one,"])
    options = {"stop_strings": [" three"], "tokenizer": tokenizer, "max_new_tokens": 9}
    with stepdiv.record(model, tokenizer) as recording:
        output = model.generate(**inputs, num_beams=2, **options)
    (trace,) = recording.traces
    assert (trace.text, trace.finish_reason) == (" two, three", "stop")
    assert trace.n_tokens == output.shape[1] - inputs.input_ids.shape[1]


def test_sampling_with_a_draft_model():
    ids, draft = torch.tensor([toy.encode("abc")]), tiny.model(seed=1)
    draft.generation_config.num_assistant_tokens_schedule = "constant"
    options = {"assistant_model": draft, "do_sample": True, "max_new_tokens": 9}
    (trace,), output = recorded(tiny.model(), tiny.tokenizer(), input_ids=ids, **options)
    assert trace.token_ids.tolist() == output[0, 3:].tolist()


def test_what_tokens_alone_cannot_give_is_refused_before_it_runs():
    model, ids, passes = tiny.model(), torch.tensor([toy.encode("abc")]), []
    embeds = model.get_input_embeddings()(ids)
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    with stepdiv.record(model, tiny.tokenizer(), confidence_k=2):
        with pytest.raises(ValueError, match="beam search with inputs_embeds"):
            model.generate(inputs_embeds=embeds, num_beams=2, max_new_tokens=2)
        with pytest.raises(ValueError, match="ConfidenceCut"):
            cut = stepdiv.ConfidenceCut(1.0)
            model.generate(ids, num_beams=2, max_new_tokens=2, stopping_criteria=[cut])
    assert passes == []


def batching(**options):
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, **options)
    small = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    return {"generation_config": config, "continuous_batching_config": small}


@BATCHES
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_batch(attention):
    model, prompts = tiny.model(), [toy.encode(prompt) for prompt in [*PROMPTS, "z"]]
    model.set_attn_implementation(attention)
    plain = model.generate_batch(prompts, **batching(eos_token_id=-1))
    end = next(iter(plain.values())).generated_tokens[2]
    before = dict(vars(model))
    with stepdiv.record(model, tiny.tokenizer()) as recording:
        outputs = model.generate_batch(prompts, **batching(eos_token_id=end))
        traces = list(recording.traces)
    assert vars(model) == before and len(recording.traces) == 3
    for trace, output in zip(traces, outputs.values(), strict=True):
        assert trace.prompt_ids.tolist() == output.prompt_ids
        assert trace.token_ids.tolist() == output.generated_tokens
        assert trace.finish_reason == ("stop" if end in output.generated_tokens else "length")
        assert_as_a_plain_pass(trace, model)
    assert {trace.finish_reason for trace in traces} == {"stop", "length"}


@BATCHES
@pytest.mark.parametrize("started_inside", [False, True])
def test_a_managers_requests_belong_to_the_recording_that_added_them(started_inside):
    model = tiny.model()
    recording = stepdiv.record(model, tiny.tokenizer())
    managing = model.continuous_batching_context_manager

    def ask(manager, *prompts):
        for prompt in prompts:
            manager.add_request(toy.encode(prompt))
        return {tuple(x.prompt_ids): x for x in (manager.get_result(timeout=60) for _ in prompts)}

    if started_inside:
        with recording, managing(**batching(eos_token_id=-1)) as manager:
            outputs = ask(manager, *PROMPTS)
    else:
        with managing(**batching(eos_token_id=-1)) as manager:
            ask(manager, "before")
            with recording:
                outputs = ask(manager, *PROMPTS)
            ask(manager, "after")
    assert [trace.prompt for trace in recording.traces] == PROMPTS
    for trace in recording.traces:
        assert trace.token_ids.tolist() == outputs[tuple(trace.prompt_ids)].generated_tokens
        assert_as_a_plain_pass(trace, model)
