"""The benchmark that compiles for absent devices. Nothing here judges a figure."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.accelerators import counting

COMPILED = """
%inner (p: s32[]) -> s32[] {
  %a = f32[] fusion(%p), kind=kLoop, calls=%fused
  %b = f32[] custom-call(%a)
  %c = f32[] bitcast(%b)
}

%outer (p: s32[]) -> s32[] {
  %d = s32[] while(%p), condition=%test, body=%inner, backend_config={"known_trip_count":{"n":"8"}}
  %e = s32[] copy(%d)
}

ENTRY %main (p: s32[]) -> s32[] {
  %f = f32[] fusion(%p), kind=kLoop, calls=%fused
  %g = s32[] while(%p), condition=%test, body=%outer
}
"""


def test_launches_count_inner_loops_by_their_trips():
    assert counting.launches_per_turn(COMPILED) == 8 * 2 + 1


def test_it_runs_and_names_a_missing_compiler(tmp_path):
    file, flags = tmp_path / "found.json", "--graph cora --targets t4,v5e --only train-gcn-5"
    command = [sys.executable, "-m", "benchmarks.accelerators", *flags.split(), "--json", file]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    found = json.loads(file.read_text())
    for target, compiler in (("t4", "jax_cuda12_plugin"), ("v5e", "libtpu")):
        is_compiled = "seconds" in found.get(target, {}).get("train-gcn-5", {})
        assert is_compiled or not importlib.util.find_spec(compiler)
        assert is_compiled != (f"{compiler} is not installed" in output)
    assert min(found["v5e"]["train-gcn-5"][what] for what in ("gathers", "loops")) > 0
