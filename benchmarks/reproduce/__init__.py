"""Reruns the papers' tables, and sets each cell beside the published figure."""
