#!/usr/bin/env bash
# Checks the ways to install, each outside the checkout. Usage: tools/check_install.sh [PART ...]
#   lines     each install line of docs/reference/accelerators.md resolves, to one CUDA version at most
#   packages  the wheel, the sdist and a git URL of HEAD run the demo, with and without a compiler
#   colab     a notebook's first cell upgrades the jax that Colab has shipped, and says when to restart
#   serving   a hardened module runs where torch is installed and jax is not
# PYTHON names the interpreter. `serving` needs an active environment with the extra `torch`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export JAX_FILLER_CACHE="$scratch/cache"
old_jax=0.7.2

"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet build uv
git clone --quiet "$root" source

build() { [ -d dist ] || tools/bin/python -m build --outdir dist source > build.log; }

resolve() { # requirements. Only their metadata is fetched.
  printf '%s\n' "${@/#.\[/./source[}" |
    tools/bin/uv pip compile --quiet --no-annotate --no-header --python tools/bin/python \
      --python-platform x86_64-manylinux_2_28 --excludes excluded.txt -
}

check_lines() {
  : > excluded.txt
  if ! resolve libtpu &> /dev/null; then
    echo libtpu > excluded.txt
    echo "NOT CHECKED: libtpu, which this index does not serve. The rest of its line is."
  fi
  mapfile -t lines < <(grep -oP '`pip install \K"\.\[[^`]*' "$root/docs/reference/accelerators.md" | tr -d '"')
  [ "${#lines[@]}" -ge 4 ]
  for line in "${lines[@]}"; do
    read -ra requirements <<< "$line"
    resolve "${requirements[@]}" > resolved.txt
    cuda=$(grep -oP '(-cu|jax-cuda)\K1\d' resolved.txt | sort -u | xargs || true)
    [ "${#cuda}" -le 2 ] || { echo "FAILED: $line brings CUDA $cuda" && return 1; }
    echo "ok: $line: CUDA ${cuda:-none},$(grep -E '^(jax|torch)==' resolved.txt | xargs printf ' %s')"
  done
}

run_demo() { # SOURCE, the compiler, and whether the native kernel must then be in use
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

check_packages() {
  build
  for compiler in c++ false; do
    built=$([ $compiler = false ] && echo False || echo True)
    run_demo dist/*.whl $compiler True
    run_demo dist/*.tar.gz $compiler "$built"
    run_demo "git+file://$scratch/source" $compiler "$built"
  done
}

check_colab() {
  build
  mkdir -p content/alone
  cp dist/*.whl content/alone
  tools/bin/uv venv --quiet --seed --python tools/bin/python colab
  tools/bin/uv pip install --quiet --python colab "jax==$old_jax" flax optax
  (cd content/alone && "$scratch/colab/bin/python" "$root/tools/first_cell.py" "$root" $old_jax)
  # With an old plugin the cell asks for jax[cuda12], which is only resolved here.
  tools/bin/uv pip install --quiet --python colab "jax==$old_jax" "jax-cuda12-plugin==$old_jax"
  tools/bin/uv pip install --dry-run --python colab dist/*.whl "jax[cuda12]" 2> planned.txt
  versions=$(grep -oP '\+ jax(lib|-cuda12-\w+)?==\K.*' planned.txt)
  [ "$(wc -l <<< "$versions")" = 4 ] && [ "$(sort -u <<< "$versions" | wc -l)" = 1 ] || return 1
  echo "ok: jax and its CUDA plugin would go from $old_jax to $(head -1 <<< "$versions") together"
}

check_serving() {
  build
  "$root/tools/check_serving.sh" dist/*.whl
}

[ $# -gt 0 ] || set -- lines packages colab serving
for part in "$@"; do "check_$part"; done
