import importlib
import os
import subprocess
import sys

import pytest

from jax_filler.cli.experiment import fingerprints

HELPERS = """
def scale(x):
    return 2 * x

def shift(x):
    return x + 1
"""
SCRIPT = """
import argparse, functools, logging, threading
import flax.linen as nn, jax, numpy as np, optax
import my_helpers

RATE, TABLE, NAMES = 0.5, np.arange(4), {"first", "second", "third"}
OPTIONS, OPTIMIZER = argparse.Namespace(width=16), optax.adam(0.01)
LOG, LOCK, UNUSED = logging.getLogger("mine"), threading.Lock(), 7

class Layer(nn.Module):
    features: int = 32

    @nn.compact
    def __call__(self, x):
        return nn.relu(x)

@jax.jit
def step(x):
    return x * RATE  # a comment

def fit(job, depth=3, *, power=1):
    from my_late_helpers import shift
    again = lambda: fit(job, TABLE, NAMES, OPTIONS, OPTIMIZER, LOG, LOCK)
    return shift(my_helpers.scale(step(Layer()(job))))

method = functools.partial(fit, power=4)
"""


@pytest.fixture
def fingerprint_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edited(old="", new=""):
        files = {"my_helpers": HELPERS, "my_late_helpers": HELPERS, "my_script": SCRIPT}
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        importlib.invalidate_caches()
        found = fingerprints.fingerprint(importlib.import_module("my_script").method)
        for name in files:
            del sys.modules[name]
        return found

    return edited


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x * RATE", "x / RATE"),
        ("0.5", "0.6"),
        ("arange(4)", "arange(1, 5)"),
        ("third", "fourth"),
        ("width=16", "width=8"),
        ("0.01", "0.02"),
        ("int = 32", "int = 64"),
        ("nn.relu", "nn.gelu"),
        ("depth=3", "depth=2"),
        ("power=4", "power=5"),
        ("2 * x", "3 * x"),
        ("x + 1", "x + 2"),
    ],
)
def test_an_edit_to_anything_that_the_function_reaches_shows(fingerprint_of, old, new):
    assert fingerprint_of(old, new) != fingerprint_of()


@pytest.mark.parametrize(("old", "new"), [("a comment", "another\n\n"), (", 7", ", 8")])
def test_comments_and_other_code_do_not_count(fingerprint_of, old, new):
    assert fingerprint_of(old, new) == fingerprint_of()


@pytest.mark.slow
def test_another_process_finds_the_same_fingerprint(fingerprint_of, tmp_path):
    here = fingerprint_of()
    code = f"import my_script, {fingerprints.__name__} as f; print(f.fingerprint(my_script.method))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    there = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert there.stdout.decode().strip() == here, there.stderr
