"""What each trick that serves only a CPU earns: an epoch with it, and with it switched off."""

import contextlib
import functools
from unittest import mock

import jax

from benchmarks.speed.ours import Result, load
from benchmarks.speed.timing import median_seconds
from jax_filler.methods.buffer.fit import _Buffer
from jax_filler.training import Schedule, Supervised, loop, make_training_data, seeds
from jax_filler.training.memory import compiled_bytes

_NEVER = 1 << 62
# What to replace, and by what.
_SWITCHES = {
    "no unrolled loss": ("jax_filler.ops.classes._FEW_CLASSES", 0),
    "no passes in turn": ("jax_filler.ops.ordering._LARGE_ARRAY", _NEVER),
    "no stored ReLU mask": ("jax_filler.ops.relu._MIN_SIZE", _NEVER),
    "no tall product": ("jax_filler.ops.tall._MIN_ROWS", _NEVER),
    "no hoisting": ("jax_filler.training.loop.hoist_invariants", lambda body, *example: body),
}


def each_switched_off(graph: str, hidden: list[int], buffer: bool, budget: float) -> Result:
    """Seconds and scratch bytes. A trick that does not apply to this graph is left out."""
    model, prepared, data = load(graph, "gcn", hidden)
    epochs = 4 if prepared.num_nodes > 10**5 else 100
    objective, key = (
        _Buffer(model, 0.5, 0.5, 0.5) if buffer else Supervised(model),
        jax.random.key(0),
    )
    run = objective, Schedule(loop.adam(0.01, 1e-3), epochs, epochs)
    frozen = jax.jit(model.init)(key, prepared) if buffer else None
    task = jax.device_put(make_training_data(prepared, data.labels, data.split, (), frozen))
    arguments = task, key, seeds.start(*run, task, key), epochs - 1
    programs, texts = {}, set()
    for name, switch in {"all tricks": None, **_SWITCHES}.items():
        jax.clear_caches()
        with mock.patch(*switch) if switch else contextlib.nullcontext():
            lowered = seeds.advance.lower(*run, *arguments)
        if (text := lowered.as_text()) not in texts:
            texts.add(text)
            programs[name] = lowered.compile()

    def chunk(program: jax.stages.Compiled) -> None:
        jax.block_until_ready(program(*arguments))

    calls = [functools.partial(chunk, program) for program in programs.values()]
    seconds = median_seconds(*calls, budget=10 * budget)
    found = zip(programs.items(), seconds, strict=True)
    return {"variants": {name: (s / epochs, compiled_bytes(made)) for (name, made), s in found}}
