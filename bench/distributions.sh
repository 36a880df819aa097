#!/usr/bin/env bash
# Measures the other step distributions for docs/results.md. It goes on where it stopped.
#
#     bench/distributions.sh FOLDER_FOR_WORK SVAMP_SOLUTIONS SVAMP_PROBLEMS MEDQA PROCESSBENCH
#
# SVAMP_SOLUTIONS has SmolLM2-360M-Instruct's greedy responses. The models write the others here.
set -euo pipefail
here=$(dirname "$0") work=$1

solved() { # SIZE NAME FILE ROWS
  local model=HuggingFaceTB/SmolLM2-$1-Instruct
  stepdiv generate "$3" --model "$model" --dtype bfloat16 --limit "$4" --batch-size 30 \
    --max-new-tokens 128 --system "Be brief." -o "$work/run-$2-$1"
  python "$here/step_distributions.py" "$model" "$3" "$work/$2-$1" --run "$work/run-$2-$1"
}
given() { # SIZE NAME FILE ROWS
  python "$here/step_distributions.py" "HuggingFaceTB/SmolLM2-$1-Instruct" "$3" "$work/$2-$1" --limit "$4"
}
given 360M svamp "$2" 480
given 360M processbench "$5" 400
solved 360M medqa "$4" 120
solved 1.7B svamp "$3" 90
given 1.7B processbench "$5" 40
solved 1.7B medqa "$4" 30
python "$here/compare_distributions.py" "$work"/{svamp,processbench,medqa}-{360M,1.7B} \
  >"$here/results/step-distributions.json"
