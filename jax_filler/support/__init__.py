"""What needs neither graphs nor JAX: safe writes, progress, constants, and PyG's modules."""
