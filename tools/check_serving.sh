#!/usr/bin/env bash
# Runs the manual's install line for a serving host, in an environment that has only torch, and
# serves a module there that the calling environment has hardened.
# Usage: tools/check_serving.sh WHEEL
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
wheel=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

(cd "$root" && python -m tests.pytorch.serve_alone write "$scratch")

python -m venv "$scratch/host"
host="$scratch/host/bin/python"
release=$(python -c 'import torch; print(torch.__version__.split("+")[0])')
unset PYTHONPATH
"$host" -m pip install --quiet --no-compile "torch==$release"
"$host" -m pip install --quiet --no-deps "$wheel"

cd "$scratch"
"$host" -c 'from importlib.util import find_spec; assert not any(map(find_spec, ["jax", "numpy"]))'
"$host" "$root/tests/pytorch/serve_alone.py" serve "$scratch"
echo "ok: a hardened module loads and serves with torch alone"
