#!/usr/bin/env bash
# Makes the runs behind docs/results.md, and writes their figures to bench/results/.
#
#     bench/prediction.sh FOLDER_FOR_RUNS svamp SOLUTIONS OTHER_PROBLEMS
#     bench/prediction.sh FOLDER_FOR_RUNS gsm8k example_model_solutions.jsonl
#     bench/prediction.sh FOLDER_FOR_RUNS processbench gsm8k.json
#
# Both SVAMP files hold questions and answers. The first also has the greedy responses of
# SmolLM2-360M-Instruct, of at most 200 tokens, and a finish_reason of "length" for those of 200.
set -euo pipefail
here=$(dirname "$0") runs=$1
small=(--model HuggingFaceTB/SmolLM2-135M-Instruct)

case $2 in
svamp)
  probes=(--model HuggingFaceTB/SmolLM2-360M-Instruct --answer-probe --hidden-states)
  stepdiv score "$3" "${probes[@]}" -o "$runs/svamp"
  stepdiv generate "$4" "${probes[@]}" --limit 168 --batch-size 56 --max-new-tokens 200 -o "$runs/svamp-other"
  python "$here/prediction.py" "$runs/svamp" "$runs/svamp-other" >"$here/results/svamp.json"
  ;;
gsm8k)
  stepdiv score "$3" "${small[@]}" --limit "${LIMIT:-50}" -o "$runs/gsm8k-with-spans"
  stepdiv score "$3" "${small[@]}" --limit "${LIMIT:-50}" -o "$runs/gsm8k-without-spans" --exclude '<<' '>>'
  for run in gsm8k-with-spans gsm8k-without-spans; do
    stepdiv evaluate "$runs/$run" --repeats 3 --json >"$here/results/$run.json"
  done
  ;;
processbench)
  stepdiv score "$3" "${small[@]}" -o "$runs/processbench"
  stepdiv evaluate "$runs/processbench" --repeats 3 --json >"$here/results/processbench.json"
  ;;
*)
  echo "the second argument must be svamp, gsm8k or processbench" >&2
  exit 2
  ;;
esac
