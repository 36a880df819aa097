"""`stepdiv compare`, on models with random weights."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import real
import tiny
import torch
import toy
from commands import run, save_model, sums, write
from gguf_files import write_gguf

import stepdiv
from stepdiv.toolkit.runs import comparing

TEXT = "".join(f"Line {i} has é and {i * i}.\n" for i in range(12))
ON_LOOPBACK = Path(__file__).parents[1] / "toolkit" / "runs" / "torchrun_on_loopback.py"


def save_rounded(name, levels):
    model = tiny.model()
    for weight in model.parameters():
        weight.data = (weight.data * levels).round() / levels
    model.save_pretrained(name)
    toy.tokenizer().save_pretrained(name)
    return model


@pytest.fixture(autouse=True)
def models(monkeypatch, tmp_path, few_draws):
    monkeypatch.chdir(tmp_path)
    save_model()
    Path("text.txt").write_text(TEXT, "utf-8")
    return {name: save_rounded(name, n) for name, n in (("coarse", 8), ("fine", 200), ("mid", 40))}


def command(file, *others, output="out"):
    named = [word for name in others for word in ("--other", name)]
    return "compare", file, "--model", "tiny", *named, "-o", output, "--window", 32


def test_plain_text_is_compared_once_and_the_models_are_ranked(models):
    results = run(*command("text.txt", "coarse", "fine", "mid"), "--json")["others"]
    assert [result["model"] for result in results] == ["fine", "mid", "coarse"]
    ids, worst = toy.encode(TEXT), results[-1]
    traces = stepdiv.load(worst["run"])
    assert np.concatenate([trace.token_ids for trace in traces]).tolist() == ids[1:]
    assert {trace.answer for trace in traces} == {None}
    start = 1 + traces[0].n_tokens + traces[1].n_tokens
    assert traces[2].prompt_ids.tolist() == ids[start - 16 : start]
    texts = [t.prompt_ids for t in traces], [t.token_ids for t in traces]
    direct = stepdiv.compare(tiny.model(), models["coarse"], toy.tokenizer(), *texts)
    assert worst["kl"] == pytest.approx(direct.kl, 1e-5)
    gap = worst["kl_above_previous"]
    assert 0 < gap["low"] < gap["value"] == pytest.approx(worst["kl"] - results[1]["kl"])

    shown = run(*command("text.txt", "coarse", "fine", "mid"))
    assert shown.index("fine") < shown.index("mid") < shown.index("Where coarse departs")
    assert f"stepdiv report {Path('out/coarse')}" in shown


def test_a_second_command_loads_only_the_models_that_it_adds(monkeypatch):
    loaded, load = [], comparing.load_model
    monkeypatch.setattr(comparing, "load_model", lambda *x: loaded.append(x[0]) or load(*x))
    run(*command("text.txt", "fine"), "--limit", 3)
    whole = run(*command("text.txt", "fine"), "--json")["others"]
    run(*command("text.txt", "fine", "mid"))
    assert loaded == ["tiny", "fine", "tiny", "fine", "mid"]
    fresh = run(*command("text.txt", "fine", output="fresh"), "--json")["others"]
    assert whole[0]["kl"] == fresh[0]["kl"]
    fewer = run(*command("text.txt", "fine"), "--limit", 1, "--json")["others"]
    assert fewer[0]["tokens"] == 31

    save_rounded("fine", 100)
    with pytest.raises(ValueError, match="choose another folder"):
        run(*command("text.txt", "fine"))
    shutil.rmtree("out/reference")
    with pytest.raises(ValueError, match="reference is gone"):
        run(*command("text.txt", "coarse"))


def test_max_kl_fails_a_job_and_so_do_broken_logits(models):
    kl = run(*command("text.txt", "mid"), "--json")["others"][0]["kl"]
    run(*command("text.txt", "mid", "fine"), "--max-kl", kl * 1.01)
    said = run(*command("text.txt", "mid", "fine"), "--max-kl", kl * 0.99, code=1)
    assert "mid has a mean KL" in said and "fine has" not in said
    models["coarse"].lm_head.weight.data[0] = torch.nan
    models["coarse"].save_pretrained("coarse")
    said = run(*command("text.txt", "coarse", "fine"), "--max-kl", 1000, code=1)
    assert "Where coarse departs" in said


def test_problems_a_run_and_a_table_of_text():
    rows = [row | {"level": i % 2} for i, row in enumerate(sums(6))]
    run("generate", *write(*rows), "--max-new-tokens", 8, "--temperature", 1)
    for file in ("in.jsonl", "run"):
        (result,) = run(*command(file, "mid", output=f"{file}-out"), "--by", "level", "--json")[
            "others"
        ]
        assert [part["name"] for part in result["splits"]["level"]] == ["0", "1"]
    assert [t.label for t in stepdiv.load("in.jsonl-out/mid")] == [False, True, True] * 2
    for own, compared in zip(stepdiv.load("run"), stepdiv.load("run-out/mid"), strict=True):
        assert (own.group, own.label, own.cut_off) == (
            compared.group,
            compared.label,
            compared.cut_off,
        )
        np.testing.assert_allclose(own.tokens["logprob"], compared.tokens["logprob"], atol=1e-4)
    with pytest.raises(ValueError, match=r"--by takes .*'level'"):
        run(*command("in.jsonl", "mid"), "--by", "levle")

    Path("text.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in TEXT.splitlines()))
    Path("windows.txt").write_text(TEXT, "utf-16", newline="\r\n")
    files = ("text.txt", "text.jsonl", "windows.txt")
    results = [run(*command(x, "mid", output=f"{x}-out"), "--json")["others"][0] for x in files]
    assert len({result["kl"] for result in results}) == 1


def test_an_adapter_and_a_model_with_too_short_a_context():
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    base = type(tiny.model()).from_pretrained("tiny")
    (adapted := peft.get_peft_model(base, config)).save_pretrained("lora")
    rows = [*sums(5), {"question": "Long?", "answer": 1, "response": "word " * 20}]
    write(*rows)
    tiny.model(max_position_embeddings=40).save_pretrained("mid")
    result = run(*command("in.jsonl", "lora", "mid"), "--json")
    assert len(result["skipped"]) == 1
    traces = stepdiv.load("out/lora")[:5]
    texts = [t.prompt_ids for t in traces], [t.token_ids for t in traces]
    direct = stepdiv.compare(base, adapted, toy.tokenizer(), *texts)
    assert [x["kl"] for x in result["others"]] == pytest.approx([0, direct.kl], 1e-4, 1e-6)


@pytest.mark.parametrize("name", ["./tiyn", "tiny/fine", "q4.gguf", "/models/q4", "a/b/c"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(name):
    with pytest.raises(FileNotFoundError, match="No such file"):
        run(*command("text.txt", "fine", name))
    assert not Path("out").exists()


def test_models_whose_names_end_alike_get_folders_of_their_own():
    names = comparing.run_names(["a/q4.gguf", "b/Q4", "c/q8.gguf", "reference", ".."], Path("out"))
    assert names["c/q8.gguf"] == "q8"
    assert len({name.lower() for name in (*names.values(), "reference", "")}) == 7
    save_rounded("x/fine", 20)
    first, second = (run(*command("text.txt", x), "--json")["others"] for x in ("fine", "x/fine"))
    both = run(*command("text.txt", "x/fine", "fine"), "--json")["others"]
    assert [(x["run"], x["kl"]) for x in both] == [(x["run"], x["kl"]) for x in first + second]
    with pytest.raises(ValueError, match=r"The runs in it are .*fine"):
        run("show", "out")


def test_no_window_cuts_a_character_in_two():
    Path("text.txt").write_text(text := "a" + "蜜蜂在冬天 " * 12, "utf-8")
    run(*command("text.txt", "fine"))
    assert "".join(trace.text for trace in stepdiv.load("out/fine")) == text[1:]


@pytest.mark.slow
def test_two_ranks_give_what_one_process_does():
    arguments = [*map(str, command("text.txt", "fine", "mid")), "--json", "--device", "cpu"]
    ranks = [sys.executable, "-P", ON_LOOPBACK, "--nproc-per-node=2", "-m", "stepdiv"]
    shared = json.loads(subprocess.check_output([*ranks, *arguments]))["others"]
    alone = run(*command("text.txt", "fine", "mid", output="alone"), "--json")["others"]
    assert [x["kl"] for x in shared] == pytest.approx([x["kl"] for x in alone], 1e-5)


@pytest.mark.slow
def test_a_gguf_file_is_its_model():
    write_gguf(*real.load(), "smol.gguf")
    arguments = "text.txt", "--model", real.SMOL, "--other", "smol.gguf", "-o", "out", "--json"
    (result,) = run("compare", *arguments)["others"]
    assert result["kl"] < 1e-6 and result["same_top"] == 1
    with pytest.raises(ValueError, match="different vocabularies"):
        run(*command("text.txt", "smol.gguf", output="mixed"))
