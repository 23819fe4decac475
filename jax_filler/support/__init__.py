"""Plumbing that knows nothing of graphs or of JAX: safe writes, progress, and PyG's modules."""
