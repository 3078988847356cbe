#!/usr/bin/env bash
# Plant one set of benchmarks/recipes: benchmarks/plant.sh held-out OUT
set -euo pipefail
for recipe in "$(dirname "$0")/recipes/$1"/*.json; do
  out="$2/$(basename "$recipe" .json)"
  [ -d "$out" ] || tlcrack plant --recipe "$recipe" --out "$out"
done
