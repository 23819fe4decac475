"""The numbers in the corrections' equations, which exist both in JAX and in PyTorch.

`core/kinds` and `pytorch/repaired/equations.py` both read them from here. This file imports
nothing, since a host that serves a PyTorch module has no JAX. A stored repair was fitted with these
values, so changing one changes what old files predict.
"""

# The blend gives a node with this many edges its weights for few and for many edges in equal parts.
HALF_DEGREE = 3.0
# The blend divides logits by this, which brings them to about the size of probabilities.
LOGIT_SCALE = 4.0
# A student's estimate of zero becomes a probability of this, divided by the number of classes.
BEND = 0.02
# An outlier in a new node's column counts as this many standard deviations at most.
FARTHEST = 30.0
# A feature that leaves its range by this share of the range's width halves the student's weight.
HALVING_EXCESS = 1 / 4

# The screen sorts edges into this many grades, by the likeness of their two ends.
GRADES = 64
# The shares of wrong edges that it tries are the multiples of `SHARE_STEP` below 0.95.
SHARE_STEP, SHARE_STEPS = 1 / 400, 380
# The likelihood's slope must exceed this many standard errors. Those are computed from counts in
# which each undirected edge appears twice.
STANDARD_ERRORS = 2
