"""Training, both fits and inference lower for accelerators, with no CPU kernel left in them."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_filler as jf
from benchmarks import tasks
from jax_filler.methods.buffer.fit import _Buffer
from jax_filler.training import loop, seeds
from jax_filler.training.data import make_training_data
from jax_filler.training.supervised import Supervised

ARCHITECTURES = ["gcn", "sage", "sgc", "gat", "gin"]
SCHEDULE = loop.Schedule(loop.adam(0.01, 1e-3), max_epochs=10, patience=5)


@functools.cache
def demo(platform):
    """With the back end that `auto` gives a large graph there."""
    data = jf.datasets.load("demo")
    return data, jf.prepare(data.graph, backend="bucketed" if platform == "tpu" else "auto")


@functools.cache
def model_and_params(architecture):
    data, graph = demo("cuda")
    model = jf.models.ARCHITECTURES[architecture](hidden=(16,), num_classes=data.num_classes)
    shapes = jax.eval_shape(model.init, jax.random.key(0), graph)
    return model, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def lowered(platform, function, *arguments):
    """The program's text. It is lowered as for a run: some rules treat an export differently."""
    traced = jax.jit(function).trace(*arguments)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def exported(platform, function, *arguments):
    """`jax.export` refuses every custom call that is not known to be stable on the platform."""
    program = jax.export.export(jax.jit(function), platforms=[platform])(*arguments)
    assert program.platforms == (platform,)
    text = program.mlir_module()
    assert not cpu_kernels(text)
    return text


def cpu_kernels(text):
    return re.findall(r"custom_call @((?:jax_filler|cpu_|lapack)\w*)", text)


def exported_loop(platform, objective, params=None, keys=()):
    data, graph = demo(platform)
    if params is not None:
        params = jax.tree.map(lambda leaf: np.broadcast_to(leaf, keys + leaf.shape), params)
    task = make_training_data(graph, data.labels, data.split, keys, params)

    def run(task, key):
        state = seeds.start.__wrapped__(objective, SCHEDULE, task, key)
        return seeds.advance(objective, SCHEDULE, task, key, state, 10).best_weights

    return exported(platform, run, task, jax.random.split(jax.random.key(0), keys))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
class TestOnEachPlatform:
    @pytest.mark.parametrize("architecture", ARCHITECTURES)
    def test_training(self, platform, architecture):
        model, _ = model_and_params(architecture)
        assert "stablehlo.while" in exported_loop(platform, Supervised(model))

    # Attention has derivative and batching rules of its own; the others share the product's.
    @pytest.mark.parametrize("architecture", ["gcn", "gat"])
    def test_the_buffer_for_a_batch_of_seeds(self, platform, architecture):
        model, params = model_and_params(architecture)
        text = exported_loop(platform, _Buffer(model, 0.5, 0.5, 0.5), params, keys=(2,))
        assert "stablehlo.while" in text

    @pytest.mark.parametrize("task", tasks.TASKS)
    def test_each_task_for_a_batch_of_seeds(self, platform, task):
        (data, graph), model = demo(platform), jf.models.GCN((4,), 2)
        objective, made = tasks.problem(task, model, graph, data, (2,))

        def run(task, key):
            state = seeds.start.__wrapped__(objective, SCHEDULE, task, key)
            return seeds.advance(objective, SCHEDULE, task, key, state, 10).best_weights

        assert "stablehlo.while" in exported(
            platform, run, made, jax.random.split(jax.random.key(0))
        )

    @pytest.mark.parametrize("solver", ["svd", "iterative"])
    def test_a_filler_iteration(self, platform, solver):
        model, params = model_and_params("sage")
        iterate = functools.partial(jf.filler_step, model, solver=solver)
        assert "HIGHEST" in exported(platform, iterate, params, demo(platform)[1])

    @pytest.mark.parametrize("architecture", ARCHITECTURES)
    def test_inference_with_both_corrections_and_the_local_fit(self, platform, architecture):
        (model, params), (_, graph) = model_and_params(architecture), demo(platform)
        params = jf.with_zero_filler(model, params, graph, local=True, exponent=1.0)
        params = jf.with_zero_buffer(model, params, graph)

        def run(params, graph):
            return model.apply(params, graph), jf.filler_step(model, params, graph)

        text = exported(platform, run, params, graph)
        assert "HIGHEST" in text
        inference = exported(platform, model.apply, params, graph)
        assert ("stablehlo.scatter" in inference) == (platform == "cuda")


def test_cpu_kernels_are_in_a_cpu_program_alone():
    (model, params), (_, graph) = model_and_params("gcn"), demo("cuda")
    assert cpu_kernels(lowered("cpu", model.apply, params, graph))
    assert not cpu_kernels(lowered("cuda", model.apply, params, graph))
