import jax
import numpy as np
import optax
import pytest

from jax_filler.heads import DEFAULT_HEAD


@pytest.mark.parametrize("classes", [2, 7, 16, 17, 40])
@pytest.mark.parametrize("scale", [1, 300])
def test_cross_entropy_and_its_gradient_equal_optaxs(classes, scale):
    rng = np.random.default_rng(classes)
    logits = scale * rng.standard_normal((30, classes), np.float32)
    labels, mask = rng.integers(classes, size=30), rng.random(30) < 0.5

    def reference(logits):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(where=mask)

    found = jax.jit(jax.value_and_grad(DEFAULT_HEAD.loss))(
        logits, np.where(mask, labels, -1), mask, None
    )
    for ours, theirs in zip(found, jax.jit(jax.value_and_grad(reference))(logits), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
