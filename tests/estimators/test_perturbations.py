import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny import SIZES, Scripted

from stepdiv import estimators as e
from stepdiv.estimators import Case
from stepdiv.estimators.models.case import user
from stepdiv.estimators.models.language_model import Prompt
from stepdiv.estimators.perturbations import IMAGE_CHANGES

STEP = "Tom gives away half, so 12 - 6 = 6 are left of $x^2$ and 1,000."


@pytest.mark.parametrize(
    ("old", "new", "rejected"),
    [
        ("gives away", "donates", None),
        ("Tom gives away half, so 12 - 6 = 6 are", "As half is given away, 12-6=6 are", None),
        ("12 - 6", "6 - 12", "formula"),
        ("12 - 6", "12 + 6", "formula"),
        ("= 6", "= 7", "formula"),
        ("$x^2$", "$x^2$ \\le", "formula"),
        ("1,000", "√1,000", "formula"),
        ("x^2", "y^2", "formula"),
        ("1,000", "1,001", "number"),
        ("half", "a third", "number"),
        ("left", "left, which is 6,", "number"),
        ("Tom", " tom", "nothing"),
        ("Tom", "Tom, of whom much can be said, " * 3, "length"),
    ],
)
def test_a_rewrite_must_keep_the_mathematics(old, new, rejected):
    (found,) = e.rewrite(Scripted(lambda prompt: STEP.replace(old, new)), [STEP], "syntax")
    assert rejected in found.reason if rejected else found == STEP.replace(old, new)


def test_image_changes():
    image = Image.new("RGB", (40, 20), (100, 120, 140))
    noise, inverted, scaled, turned = (e.perturb_image(image, kind) for kind in IMAGE_CHANGES)
    assert (np.array(noise, float) - np.array(image)).std() == pytest.approx(12, rel=0.1)
    assert inverted.getpixel((0, 0)) == (155, 135, 115)
    assert scaled.size == (30, 15)
    assert turned.height > 20
    assert noise == e.perturb_image(image, "noise") != e.perturb_image(image, "noise", seed=1)


def test_a_judge_sees_images():
    processor = transformers.AutoProcessor.from_pretrained(
        "HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False
    )
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 512, "patch_size": 64}
    text = SIZES | {
        "model_type": "llama",
        "vocab_size": len(processor.tokenizer),
        "pad_token_id": 2,
    }
    config = transformers.Idefics3Config(
        vision_config=vision,
        text_config=text,
        image_token_id=processor.image_token_id,
        scale_factor=1,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    local = e.LocalModel(model, processor)
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    found = e.Judge(local).whole([Case("Colour?", ["Red."], images=x) for x in ([red], [blue], [])])
    assert len(set(found.round(6))) == 3

    question = (
        "Task:\nColour?\n\nResponse:\nStep 1: Red.\n\nIs the response correct? Reply Yes or No."
    )
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    p = model(**processor(text=text, images=[red], return_tensors="pt")).logits[0, -1].softmax(-1)
    yes, no = (p[processor.tokenizer.encode(f"{word} {word}")].sum() for word in ("Yes", "No"))
    assert found[0] == pytest.approx((yes / (yes + no)).item(), abs=1e-5)
    assert isinstance(local.write([Prompt([user("Colour?")], images=[red])], 2)[0], str)
    with pytest.raises(ValueError, match="with its processor"):
        e.PTrue(e.LocalModel(model, processor.tokenizer)).whole([Case("?", ["a"], images=[red])])
