"""Repair a trained graph neural network for graphs whose edges change."""
