"""Our speed and memory beside PyG's and DGL's: `python -m benchmarks.speed`."""
