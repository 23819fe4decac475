"""Reads a graph from a user's tables of nodes and edges. Start at `graph`, which has the steps.

- `opening`, `delimited` and `vector_files` turn each file format into a `table.Table`.
- `roles` finds the columns of ids, labels and edge ends by their headers.
- `inference` decides how each other column becomes features, and `encoding` applies that.
- `numbers`, `dates`, `categories`, `text` and `vectors` each know one type of cell.
- `ids`, `edges`, `labels`, `parts` and `kinds` read the columns that have a role.
- `outputs` reads and writes another system's outputs, and `leaks` finds misleading columns.

These modules import pandas and Arrow, which is slow, so others import them only when needed.
"""
