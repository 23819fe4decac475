"""Serves a trained model on a graph that keeps changing, and detects when that graph has drifted.

A graph has *drifted* if its degrees or features are no longer like the training graph's.

`Predictor` is the public object. It passes each *request*, which is one call of one of its methods,
through these modules:

- `reading` and `checks` turn the caller's tables and arrays into checked features and edges;
- `live` and `ids` apply the rules for node ids, edge directions and repeated edges;
- `store`, `features`, `screening` and `arrays` hold the graph in host memory;
- `scoring` runs the model on a neighbourhood, which `blocks` or `subgraphs` cuts from the store.

`saving` writes a predictor to a file, and `drifting` compares a graph with the training graph.
"""

from jax_filler.serving.drifting import Drift, drift
from jax_filler.serving.predictor import Predictor

__all__ = ["Drift", "Predictor", "drift"]
