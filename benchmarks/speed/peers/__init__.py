"""The same work in PyTorch. Nothing here imports JAX."""
