"""The names that a docstring's example may use. The tests run this, and the API page shows it."""

SETUP = """\
import jax
import jax.numpy as jnp
import numpy as np
import jax_filler as jf

data = jf.datasets.load("demo")
graph, key = jf.prepare(data.graph), jax.random.key(0)
model = jf.models.GCN(hidden=(16,), num_classes=data.num_classes)
params, _ = jf.train(model, graph, data.labels, data.split, key=key, max_epochs=50)
"""
