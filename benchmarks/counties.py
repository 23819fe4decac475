"""`python -m benchmarks.counties SOURCE FOLDER` writes the county election tables as a graph.

`SOURCE` has `counties.csv` and `borders.csv`. The features are the six rates and incomes, and the
label is the margin of the 2016 presidential vote.
"""

import sys
from pathlib import Path

import pandas as pd


def convert(source: Path, folder: Path) -> None:
    nodes = pd.read_csv(source / "counties.csv", encoding="latin-1", thousands=",")
    nodes = nodes.drop(columns=["County", "State", "POP_ESTIMATE_2016"])
    nodes = nodes.rename(columns={"FIPS": "id", "margin_2016": "label"})
    nodes = nodes.dropna(subset=nodes.columns.drop("label"))
    edges = pd.read_csv(source / "borders.csv").set_axis(["source", "target"], axis=1)
    folder.mkdir(parents=True, exist_ok=True)
    nodes.to_csv(folder / "nodes.csv", index=False)
    edges[edges.isin(set(nodes["id"])).all(axis=1)].to_csv(folder / "edges.csv", index=False)


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
