#!/usr/bin/env bash
# Tests `loader=` with PyG's real samplers. They need pyg-lib or torch-sparse, which PyPI has no
# wheels of, so this takes conda-forge's, with the older torch that they were built for. All else
# comes from the calling environment. Usage: tools/check_loaders.sh [FOLDER TO KEEP THEM IN]
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
prefix=${1:-$scratch/samplers}

if [ ! -x "$prefix/bin/python" ]; then
  version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  micromamba create --quiet --yes --no-pyc --prefix "$prefix" --channel conda-forge \
    "python=$version" pyg-lib pytorch_sparse "pytorch=*=cpu_generic*"
fi
# A .pth file comes after the environment's own packages, so its torch is the one that is found.
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
python -c "$packages" > "$("$prefix/bin/python" -c "$packages")/caller.pth"

"$prefix/bin/python" -c 'import torch; print("torch", torch.__version__)'
REQUIRE_PYG_SAMPLERS=1 JAX_DISABLE_MOST_OPTIMIZATIONS=1 \
  "$prefix/bin/python" -m pytest -q -p no:cacheprovider tests/pytorch/test_loaders.py
