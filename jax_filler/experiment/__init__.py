"""Whole experiments: the papers' presets, the runner, and its tables, plots and files."""
