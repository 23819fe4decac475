"""Runs whole experiments for `python -m jax_filler.run`: train, repair, score and report.

`command` drives the steps. `flags`, `settings` and `presets` decide what to run, and `setup`
prepares the data and the model. `folder` and `manifest` keep the results, and `backlog`
finds those that are missing or outdated. `runner` computes them, with `fitting` and `measuring`.
`tables`, `comparison`, `plots` and `verdict` present them, and `deployment` fits the final model.

A *row* is one line of the result tables: the unrepaired model, which is called `base`, or one
method. A *level*, from 0 to 1, says how strongly the scenario changes the graph after training.
"""
