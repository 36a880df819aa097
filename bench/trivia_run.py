"""
SmolLM2-1.7B-Instruct's greedy answers to EVOUNA's first TriviaQA questions.

    python bench/trivia_run.py triviaqa.jsonl FOLDER brief|sentences COUNT

Asked to be brief, this model still writes a sentence, so for `brief` its reply is begun for it.
"""

import json
import sys
from pathlib import Path

import stepdiv
from stepdiv.hosts import loading

BATCH = 32


def prompt_of(tokenizer, question, brief):
    messages = [{"role": "user", "content": f"{question}\n\nAnswer briefly."}]
    if brief:
        system = {"role": "system", "content": "Answer in a few words."}
        messages = [system, {"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(f"{text}Answer:" if brief else text)


file, folder, style, count = sys.argv[1:]
rows = [json.loads(line) for line in Path(file).read_text().splitlines()[: int(count)]]
rows.sort(key=lambda row: len(row["question"]))  # for less padding
model, tokenizer = loading.load_model("HuggingFaceTB/SmolLM2-1.7B-Instruct", "cpu", "bfloat16")
Path(folder).mkdir(parents=True, exist_ok=True)
for start in range(0, len(rows), BATCH):
    batch, brief = rows[start : start + BATCH], style == "brief"
    prompts = [prompt_of(tokenizer, row["question"], brief) for row in batch]
    with stepdiv.record(model, tokenizer) as recording:
        loading.generate(model, tokenizer, prompts, 0, max_new_tokens=12 if brief else 48)
    for trace, row in zip(recording.traces, batch, strict=True):
        trace.meta["names"] = row["golden_answer"].split("/")
    stepdiv.save(recording.traces, Path(folder, f"{start:05}.safetensors"))
