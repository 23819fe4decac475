"""What a repaired module needs to be loaded and served. All of it imports only torch.

A repaired module is a trained torch module with up to four kinds of correction. *FILLER* adds a
linear term to each message-passing layer. The *screen* drops edges that look wrong before the first
layer. *Backfill* mixes the outputs of nodes with few edges with a regression on their features. The
*blend* adds to the outputs a weighted sum of several such estimates, by each node's degree.

- `equations` has the corrections' equations, and `edges` applies the screen to a call's arguments.
- `record` says where each repair applies, and how a state dict stores that.
- `module` gives a module the methods that apply its repairs, and `scripting` rewrites those for
  TorchScript.
- `assembly` puts repairs into a whole model, takes them out, and restores them from a state dict.
- `arguments` finds a tensor among the nested arguments of a call.
"""

from jax_filler.pytorch.repaired.module import repaired

# Pickles call this function by its name, which must therefore not follow the file that defines it.
repaired.__module__ = __name__

__all__ = ["repaired"]
