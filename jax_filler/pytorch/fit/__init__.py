"""Fitting repairs for a PyTorch module. This needs JAX and PyG as well as torch.

The fits are those of `jax_filler.methods`, which see the module as a `Model` whose forward pass
calls back into torch. Start at `calls`, which has the public functions, and `fitting`, which has
the steps that they share:

1. `tracing` watches one call of the module, and `reading` decides from it where a repair goes.
2. `model` presents the module and its data to JAX. It runs the module through `runner`, on copies
   of the data with other edges, which `data` makes.
3. `supervision` and `links` find the task and the labels.
4. The fitted arrays become buffers of a repaired module, and `profiles` records statistics of
   the training graph, by which drift is detected later.
"""
