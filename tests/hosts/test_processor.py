import pytest
import real
import torch
import toy
from real import ORACLE, assert_match, inputs
from transformers import LogitsProcessor

import stepdiv


def test_scores_come_back_untouched():
    processor, scores = stepdiv.StepDivProcessor(toy.tokenizer()), toy.logits_for([0])
    before = scores.clone()
    assert isinstance(processor, LogitsProcessor)
    assert processor(torch.tensor([[1]]), scores) is scores
    assert torch.equal(scores, before)
    scores.zero_()  # as a later processor may
    toy.assert_numbers(processor.finish(torch.tensor([[1, 2]]))[0], before)


def test_it_can_be_used_again_even_after_a_refusal():
    model, tokenizer = real.load()
    processor = stepdiv.StepDivProcessor(tokenizer)
    options = {"max_new_tokens": 3, "logits_processor": [processor], **ORACLE}
    for _ in range(2):
        output = model.generate(**inputs(), **options)
        assert_match(processor.finish(output), output, tokenizer)
        output = model.generate(**inputs(), **options)
        with pytest.raises(ValueError, match="prompts differ"):
            processor.finish(output.sequences.flip(0))


def test_output_without_ids_loses_nothing():
    processor = stepdiv.StepDivProcessor(toy.tokenizer())
    processor(torch.tensor([[1]]), toy.logits_for([0]))
    with pytest.raises(TypeError, match="return_tensors=True"):
        processor.finish([{"generated_text": "a"}])
    assert processor.finish(torch.tensor([[1, 2]]))[0].n_tokens == 1


def test_a_processor_that_was_never_called_says_so():
    with pytest.raises(RuntimeError, match="paged"):
        stepdiv.StepDivProcessor(toy.tokenizer()).finish(torch.tensor([[1, 2]]))


def padded_by_a_criterion(pad, greedy, ends=True):
    """As `generate` calls it. The first of two rows is ended after its sixth token."""
    tokenizer, random = toy.tokenizer(), torch.Generator().manual_seed(0)
    processor, ids = stepdiv.StepDivProcessor(tokenizer), torch.tensor([[1], [2]])
    for position in range(9):
        scores = torch.randn(2, 300, generator=random)
        scores[:, 256:] = scores[:, pad] = -2 if greedy else -15
        processor(ids, scores)
        drawn = torch.multinomial(scores.softmax(1), 1, generator=random)
        tokens = scores.argmax(1, keepdim=True) if greedy else drawn
        if ends and position > 5:
            tokens[0] = pad
        ids = torch.cat([ids, tokens], 1)
    return processor.finish(ids)


@pytest.mark.parametrize("greedy", [True, False])
@pytest.mark.parametrize("pad", ["<eos>", "a"])
def test_padding_that_the_scores_did_not_choose_is_an_error(pad, greedy):
    (pad,) = toy.encode(pad)
    with pytest.raises(ValueError, match=r"sequences \[0\] end in padding"):
        padded_by_a_criterion(pad, greedy)
    assert [trace.n_tokens for trace in padded_by_a_criterion(pad, greedy, ends=False)] == [9, 9]


def test_an_end_that_it_was_not_told_of_is_an_error():
    model, tokenizer = real.load(real.T5)
    processor = stepdiv.StepDivProcessor(tokenizer, eos_token_id=[])
    batch = inputs(["translate English to German: It is late.", "Is ice cold? yes or no"], real.T5)
    output = model.generate(**batch, logits_processor=[processor])
    with pytest.raises(ValueError, match=r"sequences \[1\] end in padding"):
        processor.finish(output)
