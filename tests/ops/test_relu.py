import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_filler as jf
from jax_filler import ops
from jax_filler.ops.relu import relu
from tests import toy

Z = np.float32([[-2, 0, 3, np.nan], [np.inf, -np.inf, 1e-30, -1]])


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr("jax_filler.ops.relu._MIN_SIZE", 1)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.vmap(f))])
def test_values_and_gradients_equal_jaxs(transform):
    np.testing.assert_array_equal(transform(relu)(jnp.asarray(Z)), jax.nn.relu(Z))
    finite = jnp.nan_to_num(Z, posinf=5)
    ours, theirs = (
        transform(jax.grad(lambda z, f=f: (f(z) * z + f(z)).sum())) for f in (relu, jax.nn.relu)
    )
    np.testing.assert_array_equal(ours(finite), theirs(finite))


def test_only_a_gradient_for_this_cpu_has_the_native_call():
    assert "jax_filler_store" not in jax.jit(relu).lower(Z).as_text()
    gradient = jax.jit(jax.grad(lambda z: relu(z).sum()))
    lowered = gradient.trace(Z).lower(lowering_platforms=("cpu",))
    assert ("jax_filler_store" in lowered.as_text()) == ops.native_available()
    exported = jax.export.export(gradient, platforms=("cpu", "cuda", "tpu"))(Z)
    assert "jax_filler_store" not in exported.mlir_module()


def test_what_saves_memory_on_large_graphs_changes_no_weight(monkeypatch):
    def trained():
        jax.clear_caches()
        model = jf.models.SAGE(hidden=(8, 8), num_classes=toy.CLASSES)
        return jf.train(model, *toy.problem(), key=jax.random.key(0), max_epochs=5)[0]

    monkeypatch.setattr("jax_filler.ops.ordering._LARGE_ARRAY", 1)
    frugal = trained()
    monkeypatch.undo()
    toy.assert_close(frugal, trained(), 1e-5)
