"""The three commands: `experiment` behind `jax_filler.run`, `predict`, and `extend`.

`console` has what they do alike around their work, and `graph_flags` the flags that they share.
"""
