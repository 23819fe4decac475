"""A graph from a table of nodes and a table of edges."""
