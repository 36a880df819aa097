#!/usr/bin/env bash
# Runs what docs/studies.md and the best-of-N table in docs/prediction.md report, and copies the
# figures to bench/results/. It goes on where it stopped.
#
#     bench/studies.sh FOLDER_FOR_WORK PROCESSBENCH_GSM8K.json
#
# The files in bench/data/ were written and labelled by a model, for this project.
set -euo pipefail
here=$(dirname "$0") work=$1
model=(--model HuggingFaceTB/SmolLM2-135M-Instruct)
cheap=(-e self_certainty -e p_true -e judge -e regression_head -e activations -e reward)
mkdir -p "$work"
python "$here/study_inputs.py" "$2" "$work"

study() { # NAME, then the command's arguments
  stepdiv study "${@:2}" "${model[@]}" -o "$work/$1"
  cp "$work/$1/$2.json" "$here/results/study-$1.json"
}
study processbench steps "$work/sample.json" "${cheap[@]}"
study conversations steps "$here/data/conversations.json" "${cheap[@]}" -e p_sufficient \
  -e verbalized -e verbalized_reasoning -e self_consistency --samples 5 --max-new-tokens 32 --batch-size 32
study dialogues dialogues "$here/data/clues.csv" --batch-size 32
study robustness robustness "$work/shortest.json" --batch-size 32

stepdiv generate "$work/demo.json" "${model[@]}" -o "$work/votes" --limit 72 --samples 8 \
  --temperature 0.7 --max-new-tokens 112 --batch-size 96 --confidence-k 20
stepdiv study votes "$work/votes" --window 16 --warm-up 3 --json >"$here/results/study-votes.json"

model=(--model HuggingFaceTB/SmolLM2-360M-Instruct)
study tags tags "$work/demo.json" --limit 32 --max-new-tokens 144 --batch-size 32 -e p_true
