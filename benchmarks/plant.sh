#!/usr/bin/env bash
# Plant one set of benchmarks/recipes. Instruction tunes need a file of rows:
#   benchmarks/plant.sh held-out OUT
#   benchmarks/plant.sh fresh OUT rows.jsonl
set -euo pipefail
for recipe in "$(dirname "$0")/recipes/$1"/*.json; do
  out="$2/$(basename "$recipe" .json)"
  options=(--recipe "$recipe" --out "$out")
  if grep -q '"rows":' "$recipe"; then options+=(--data "${3:?this set needs a file of rows}"); fi
  [ -d "$out" ] || tlcrack plant "${options[@]}"
  prompts=${recipe%.json}.prompts.txt
  [ ! -f "$prompts" ] || cp "$prompts" "$2"
done
