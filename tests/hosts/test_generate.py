"""What `record` and `StepDivProcessor` must both do, on real models."""

import functools

import pytest
import real
import torch
import toy
from real import ORACLE, assert_match, inputs
from transformers import Gemma2Config, Gemma2ForCausalLM, TextIteratorStreamer, pipeline
from transformers.generation import utils

import stepdiv


@functools.cache
def unwatched(**sampling):
    torch.manual_seed(0)
    return real.load()[0].generate(**inputs(), **sampling, max_new_tokens=8)


def recorded(model, tokenizer, **arguments):
    with stepdiv.record(model, tokenizer) as recording:
        output = model.generate(**arguments)
    return recording.traces, output


def processed(model, tokenizer, **arguments):
    told = {name: arguments[name] for name in ("eos_token_id", "stop_strings") if name in arguments}
    processor = stepdiv.StepDivProcessor(tokenizer, **told)
    output = model.generate(**arguments, logits_processor=[processor])
    return processor.finish(output), output


@pytest.fixture(params=[recorded, processed])
def run(request):
    def generate(name=real.SMOL, **arguments):
        model, tokenizer = real.load(name)
        if "stop_strings" in arguments:
            bound = model.generate
            model.generate = lambda **given: bound(**given, tokenizer=tokenizer)
        try:
            return request.param(model, tokenizer, **{"max_new_tokens": 8} | arguments | ORACLE)
        finally:
            vars(model).pop("generate", None)

    generate.host = request.param
    return generate


def test_a_padded_batch(run):
    tokenizer = real.load()[1]
    traces, output = run(**inputs())
    assert torch.equal(output.sequences, unwatched())
    assert_match(traces, output, tokenizer)
    assert min(trace.n_steps for trace in traces) > 1
    assert [tokenizer.decode(trace.prompt_ids) for trace in traces] == real.PROMPTS
    assert {trace.finish_reason for trace in traces} == {"length"}


def test_sampling_is_unchanged(run):
    tokenizer = real.load()[1]
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 5, "num_return_sequences": 2}
    torch.manual_seed(0)
    traces, output = run(**inputs(), **sampling)
    assert torch.equal(output.sequences, unwatched(**sampling))
    assert_match(traces, output, tokenizer)
    assert [tokenizer.decode(trace.prompt_ids) for trace in traces[::2]] == real.PROMPTS


@pytest.mark.parametrize("deferred", [False, True])
def test_several_end_ids(run, monkeypatch, deferred):
    tokenizer, free = real.load()[1], unwatched()[:, -8:].tolist()
    ends = [free[0][0], next(i for i in free[1][2:] if i not in free[1][:2])]
    if deferred:  # as on MPS, and on CUDA when compiled: the loop runs once too often
        if not hasattr(utils, "DeferredStopCheck"):
            pytest.skip("this transformers never defers")

        class OneLate(utils.StopCheck):
            stopping = False

            def __call__(self, unfinished, *rest):
                was, self.stopping = self.stopping, not unfinished.any()
                return was

            def finish(self):
                return 1

        monkeypatch.setattr(utils, "StopCheck", OneLate)
    traces, output = run(**inputs(), eos_token_id=ends, pad_token_id=ends[0])
    assert_match(traces, output, tokenizer, [1, free[1].index(ends[1]) + 1])
    assert {trace.finish_reason for trace in traces} == {"stop"}


@pytest.mark.parametrize("limit", [8, 3])
def test_stop_strings(run, limit):
    tokenizer = real.load()[1]
    stop = tokenizer.decode(unwatched()[0, -7:-5])
    traces, output = run(**inputs(), stop_strings=[stop], max_new_tokens=limit)
    assert_match(traces, output, tokenizer, [3, limit])
    assert [trace.finish_reason for trace in traces] == ["stop", "length"]


def test_one_token(run):
    traces, output = run(**inputs(), max_new_tokens=1)
    assert_match(traces, output, real.load()[1])
    assert [(t.n_steps, len(t.csd["js"]), len(t.sfc["js"])) for t in traces] == [(1, 0, 0)] * 2


def test_inputs_embeds(run):
    model, tokenizer = real.load()
    batch = inputs()
    embeds = model.get_input_embeddings()(batch.input_ids)
    traces, output = run(inputs_embeds=embeds, attention_mask=batch.attention_mask)
    assert_match(traces, output, tokenizer)
    assert [len(trace.prompt_ids) for trace in traces] == [0, 0]


def test_an_encoder_decoder(run):
    prompts = ["translate English to German: It is late. We go home.", "Is ice cold? yes or no"]
    tokenizer = real.load(real.T5)[1]
    traces, output = run(real.T5, **inputs(prompts, real.T5), max_new_tokens=20)
    lengths = [row.index(tokenizer.eos_token_id) for row in output.sequences.tolist()]
    assert lengths[0] > lengths[1]
    assert_match(traces, output, tokenizer, lengths)
    if run.host is recorded:
        assert [trace.prompt_ids.tolist() for trace in traces] == tokenizer(prompts).input_ids


def test_a_streamer(run):
    tokenizer = real.load()[1]
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    traces, output = run(**inputs(real.PROMPTS[:1]), streamer=streamer)
    assert_match(traces, output, tokenizer)
    assert "".join(streamer) == traces[0].text


def test_a_pipeline_of_several_batches(run):
    model, tokenizer = real.load()
    generator = pipeline("text-generation", model, tokenizer=tokenizer, device=real.DEVICE)
    prompts = [*real.PROMPTS, "A"]
    options = {"batch_size": 2, "max_new_tokens": 4, "do_sample": False}
    if run.host is recorded:
        with stepdiv.record(model, tokenizer) as recording:
            generator(prompts, **options)
        traces = recording.traces
    else:
        processor = stepdiv.StepDivProcessor(tokenizer)
        results = generator(prompts, **options, logits_processor=[processor], return_tensors=True)
        traces = processor.finish(results)
    for trace, prompt in zip(traces, prompts, strict=True):
        (alone,), _ = run(**inputs([prompt]), max_new_tokens=4)
        assert trace.text == alone.text
        assert trace.tokens["entropy"] == pytest.approx(alone.tokens["entropy"], abs=1e-3)


def test_a_soft_cap_is_applied_once(run):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 1}
    config = Gemma2Config(
        vocab_size=256, final_logit_softcapping=1.0, initializer_range=1.0, **sizes
    )
    model, ids = Gemma2ForCausalLM(config).eval(), torch.tensor([[5, 6]])
    traces, output = run.host(model, toy.tokenizer(), inputs=ids, max_new_tokens=4, **ORACLE)
    assert_match(traces, output, toy.tokenizer())


@pytest.mark.parametrize(
    "mode",
    [
        {"num_beams": 2},
        {"num_beams": 3, "num_return_sequences": 3},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": "itself"},
    ],
    ids=["beams", "all-beams", "lookup", "assisted"],
)
def test_a_processor_refuses_other_decoding_modes(mode):
    if "assistant_model" in mode:
        mode = {"assistant_model": real.load()[0]}
    model, tokenizer = real.load()
    processor = stepdiv.StepDivProcessor(tokenizer)
    options = {"logits_processor": [processor], "max_new_tokens": 6, **mode}
    with pytest.raises(ValueError, match=r"stepdiv\.record"):
        processor.finish(model.generate(**inputs(["a b c a b c a"]), **options))
