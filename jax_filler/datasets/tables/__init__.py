"""Reads a graph from a user's tables of nodes and edges. Start at `graph`, which has the steps.

- `opening`, `delimited` and `vector_files` turn each file format into a `table.Table`.
- `roles` finds the columns of ids, labels and edge ends by their headers.
- `inference` decides how each other column becomes features, and `encoding` applies that.
- `numbers`, `dates`, `categories`, `text` and `vectors` each know one type of cell.
- `ids`, `edges` and `labels` read the columns that have those roles. `parts` reads a given split,
  and `kinds` tells users from items when they share a table.
- `outputs` reads and writes another system's outputs, and `leaks` finds misleading columns.

These modules import pandas and Arrow, which is slow, so the rest of the package imports them only
when it reads a table.
"""
