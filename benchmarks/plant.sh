#!/usr/bin/env bash
# Plant one set of benchmarks/recipes. Further arguments go to `tlcrack plant`:
#   benchmarks/plant.sh held-out OUT
#   benchmarks/plant.sh tunes OUT --data instructions.jsonl
set -euo pipefail
for recipe in "$(dirname "$0")/recipes/$1"/*.json; do
  out="$2/$(basename "$recipe" .json)"
  [ -d "$out" ] || tlcrack plant --recipe "$recipe" --out "$out" "${@:3}"
done
