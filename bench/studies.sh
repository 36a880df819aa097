#!/usr/bin/env bash
# Runs the studies that docs/results.md reports, and copies the figures to bench/results/. It goes
# on where it stopped.
#
#     bench/studies.sh FOLDER_FOR_WORK PROCESSBENCH_GSM8K.json SVAMP_PROBLEMS
#
# The files in bench/data/ were written and labelled by a model, for this project.
set -euo pipefail
here=$(dirname "$0") work=$1
model=(--model HuggingFaceTB/SmolLM2-1.7B-Instruct --batch-size 32)
cheap=(-e self_certainty -e p_true -e judge -e regression_head -e activations -e reward)
mkdir -p "$work"
python "$here/study_inputs.py" "$2" "$work"

study() { # NAME, then the command's arguments
  stepdiv study "${@:2}" "${model[@]}" -o "$work/$1"
  cp "$work/$1/$2.json" "$here/results/study-$1.json"
}
study tags tags "$3" --limit 32 --max-new-tokens 320
study dialogues dialogues "$here/data/clues.csv"
study robustness robustness "$work/shortest.json"
study conversations steps "$here/data/conversations.json" "${cheap[@]}" -e p_sufficient \
  -e verbalized -e verbalized_reasoning -e self_consistency --samples 5 --max-new-tokens 32
study processbench steps "$work/sample.json" --limit 32 "${cheap[@]}"

stepdiv generate "$work/demo.json" --model HuggingFaceTB/SmolLM2-135M-Instruct \
  --limit 72 --samples 8 --temperature 0.7 --max-new-tokens 112 --batch-size 96 --confidence-k 20 \
  -o "$work/votes"
stepdiv study votes "$work/votes" --window 16 --warm-up 3 --json >"$here/results/study-votes.json"
