#!/usr/bin/env bash
# Runs EvalQReason's experiment, and writes its figures to bench/results/. It takes hours on a CPU,
# and resumes.
#
#     bench/evalqreason.sh FOLDER_FOR_RUNS math500 math500.jsonl
#     bench/evalqreason.sh FOLDER_FOR_RUNS medqa test.jsonl
set -euo pipefail
here=$(dirname "$0") runs=$1 name=$2 problems=$1/$2.jsonl

case $name in
math500)
  column=problem
  options=(--max-new-tokens 1200 --id-column unique_id
    --system '/system_override You are a helpful assistant.'
    --instruction 'Solve it concisely, step by step. Put the answer in \boxed{}.')
  ;;
medqa)
  column=question
  options=(--max-new-tokens 700 --id-column realidx
    --system '/system_override Reason in a few short steps, one on each line, before you answer.')
  ;;
*)
  echo "the second argument must be math500 or medqa" >&2
  exit 2
  ;;
esac

# The 150 shortest problems, which cost the least.
mkdir -p "$runs"
python - "$3" "$column" >"$problems" <<'PYTHON'
import json, sys
path, column = sys.argv[1:]
for row in sorted(map(json.loads, open(path)), key=lambda row: len(row[column]))[:150]:
    row.pop("solution", None)
    print(json.dumps(row))
PYTHON

stepdiv generate "$problems" --model HuggingFaceTB/SmolLM3-3B --template-arg enable_thinking=false \
  --batch-size 75 "${options[@]}" -o "$runs/$name"
python "$here/evalqreason.py" "$runs/$name" >"$here/results/evalqreason-$name.json"
