"""What the real programs become on accelerators that are not there."""
