"""The named benchmark datasets.

`catalogue` lists each one's files, `search` finds them on disk, `download` fetches them, and
`cache` keeps the parsed result. `planetoid` and `published` read the formats that only benchmarks
have, and `demo` generates a small graph.
"""
