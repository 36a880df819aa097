#!/usr/bin/env bash
# Makes the runs behind docs/prediction.md, and writes their figures to bench/results/.
#
#     bench/prediction.sh FOLDER_FOR_RUNS svamp SOLUTIONS OTHER_SOLUTIONS
#     bench/prediction.sh FOLDER_FOR_RUNS gsm8k example_model_solutions.jsonl
#     bench/prediction.sh FOLDER_FOR_RUNS processbench gsm8k.json
#
# The SVAMP files hold questions, answers, and the greedy responses of SmolLM2-360M-Instruct, as
# `stepdiv generate --max-new-tokens 200` and `stepdiv export --by trace` make them.
set -euo pipefail
here=$(dirname "$0") runs=$1
small=HuggingFaceTB/SmolLM2-135M-Instruct

case $2 in
svamp)
  probes=(--model HuggingFaceTB/SmolLM2-360M-Instruct --answer-probe --hidden-states)
  stepdiv score "$3" "${probes[@]}" -o "$runs/svamp"
  stepdiv score "$4" "${probes[@]}" -o "$runs/svamp-other"
  python "$here/prediction.py" "$runs/svamp" "$runs/svamp-other" >"$here/results/svamp.json"
  ;;
gsm8k)
  stepdiv score "$3" --model $small --limit "${LIMIT:-80}" -o "$runs/gsm8k-with-spans"
  stepdiv score "$3" --model $small --limit "${LIMIT:-80}" -o "$runs/gsm8k-without-spans" --exclude '<<' '>>'
  for run in gsm8k-with-spans gsm8k-without-spans; do
    stepdiv evaluate "$runs/$run" --repeats 3 --json >"$here/results/$run.json"
  done
  ;;
processbench)
  stepdiv score "$3" --model $small -o "$runs/processbench"
  stepdiv evaluate "$runs/processbench" --repeats 3 --json >"$here/results/processbench.json"
  ;;
*)
  echo "the second argument must be svamp, gsm8k or processbench" >&2
  exit 2
  ;;
esac
