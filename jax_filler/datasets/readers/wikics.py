"""Wiki-CS: one JSON file."""

import json
from itertools import chain
from pathlib import Path

import numpy as np

from jax_filler.datasets.assembly import RawGraph
from jax_filler.files import reading
from jax_filler.graph.split import Split


def read(path: Path) -> RawGraph:
    with reading(path):
        content = json.loads(path.read_bytes())
        links, test = content["links"], np.array(content["test_mask"], bool)
        return RawGraph(
            features=np.array(content["features"], np.float32),
            sources=np.repeat(np.arange(len(links)), [len(targets) for targets in links]),
            targets=np.fromiter(chain.from_iterable(links), np.int64),
            labels=np.array(content["labels"], np.int64),
            splits=[
                Split(np.array(train, bool), np.array(validation, bool), test)
                for train, validation in zip(
                    content["train_masks"], content["val_masks"], strict=True
                )
            ],
            notes=["Ignored 'stopping_masks': training stops on the validation nodes."],
        )
