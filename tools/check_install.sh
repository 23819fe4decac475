#!/usr/bin/env bash
# Installs the wheel, the sdist and a git URL of HEAD, each outside the checkout, with and without
# a compiler, and runs the demo from each. Usage: tools/check_install.sh [PYTHON]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export JAX_FILLER_CACHE="$scratch/cache"

"${1:-python3}" -m venv tools
tools/bin/pip install --quiet build
git clone --quiet "$root" source
tools/bin/python -m build --outdir dist source > build.log

check() { # SOURCE, the compiler, and whether the native kernel must then be in use
  rm -rf env runs
  tools/bin/python -m venv --without-pip env
  CC=$2 CXX=$2 tools/bin/pip --python env/bin/python install --quiet --no-compile "$1"
  env/bin/jax-filler --version
  env/bin/jax-filler --seeds 1 --quiet | grep -E "Sparse product|^filler-local +[0-9]"
  env/bin/python -c "from jax_filler import ops; assert ops.native_available() == $3"
  echo "ok: ${1##*/}, compiler $2"
  # pip would reuse the wheel that it built, and with it the kernel.
  tools/bin/pip cache remove jax_filler > /dev/null 2>&1 || true
}

for compiler in c++ false; do
  built=$([ $compiler = false ] && echo False || echo True)
  check dist/*.whl $compiler True
  check dist/*.tar.gz $compiler "$built"
  check "git+file://$scratch/source" $compiler "$built"
done
