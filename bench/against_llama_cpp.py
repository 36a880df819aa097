"""
`compare` beside `llama-perplexity --kl-divergence`, on the same tokens and threads.

    python bench/against_llama_cpp.py TEXT FOLDER [--model NAME] [--windows 16]

It needs llama.cpp's programs on PATH. FOLDER keeps the GGUF files. Both tools' times are of their
two passes, one that writes the reference and one that reads it, without loading the models.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import stepdiv
from stepdiv.hosts.loading import load_model

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from gguf_files import write_gguf

WINDOW = 512


def llama_perplexity(*arguments):
    """What it printed, and the seconds from the start of its pass to its last line."""
    threads = ["--threads", torch.get_num_threads(), "--ctx-size", WINDOW]
    command = map(str, ["llama-perplexity", *threads, *arguments])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(command), **pipes) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout]
    printed = "".join(line for _, line in lines)
    if process.returncode:
        raise RuntimeError(printed)
    started = next(at for at, line in lines if re.search(r"over \d+ chunks", line))
    ended = max(at for at, line in lines if re.search("Final estimate|Same top p:", line))
    return printed, ended - started


def timed(work, *arguments, **options):
    started = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0"])
    given = parser.parse_args()
    folder = given.folder / Path(given.model).name
    folder.mkdir(parents=True, exist_ok=True)
    model, tokenizer = load_model(given.model, "cpu")
    whole, base, reference = folder / "F32.gguf", folder / "base.kld", folder / "reference"
    if not whole.exists():
        write_gguf(model, tokenizer, whole)

    windows = ["--file", given.text, "--chunks", given.windows]
    _, their_first = llama_perplexity("--model", whole, *windows, "--kl-divergence-base", base)
    ids = np.fromfile(base, np.int32, given.windows * WINDOW, offset=20).reshape(-1, WINDOW)
    texts = ids[:, : WINDOW // 2 + 1], ids[:, WINDOW // 2 + 1 :]  # as llama.cpp scores them
    shutil.rmtree(reference, ignore_errors=True)
    stepdiv.score(model, tokenizer, ["a"], ["b"])  # which reads the vocabulary, a part of loading
    _, our_first = timed(stepdiv.save_reference, model, tokenizer, *texts, reference, batch_size=1)
    tokens, stored = texts[1].size, sum(x.stat().st_size for x in reference.glob("text-*"))

    for kind in given.types:
        if not (file := folder / f"{kind}.gguf").exists():
            subprocess.run(["llama-quantize", whole, file, kind], check=True, capture_output=True)
        reading = ["--kl-divergence-base", base, "--kl-divergence"]
        printed, their_second = llama_perplexity("--model", file, *reading)
        other, _ = load_model(str(file), "cpu")
        compared, our_second = timed(stepdiv.compare, reference, other, tokenizer, batch_size=1)
        theirs = {
            "kl": float(re.search(r"Mean +KLD: +([\d.]+)", printed)[1]),
            "same_top": float(re.search(r"Same top p: +([\d.]+)", printed)[1]) / 100,
            "seconds": [their_first, their_second],
            "bytes_a_token": base.stat().st_size / tokens,
        }
        ours = {"kl": compared.kl, "same_top": compared.same_top}
        ours |= {"seconds": [our_first, our_second], "bytes_a_token": stored / tokens}
        case = {"model": given.model, "type": kind, "tokens": tokens}
        print(json.dumps(case | {"llama.cpp": theirs, "stepdiv": ours}), flush=True)


if __name__ == "__main__":
    main()
