"""The splits of an `.npz`: masks, lists of nodes, or a word for each node."""

import numpy as np

from jax_filler.datasets.names import loose, words_of
from jax_filler.datasets.readers.arrays import Archive
from jax_filler.datasets.splits import PARTS, part_named, split_of
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError
from jax_filler.graph.split import Split


def read_splits(archive: Archive, num_nodes: int, is_needed: bool) -> list[Split]:
    """If a split `is_needed`, an array that seems to hold a missing part is an error."""
    keys = [_key_of(archive, part, is_needed) for part in range(3)]
    if not any(keys) and (split := _from_words(archive, num_nodes)):
        return [split]
    signs = {word for word, part in PARTS.items() if keys[part] is None}
    signs |= set() if any(keys) else {"split", "splits", "fold", "folds", "mask", "masks"}
    if is_needed and (doubtful := [key for key in archive.unread if signs & set(words_of(key))]):
        raise InputError(
            f"{archive.path} seems to have a split in {listed(doubtful)}, which cannot be read. "
            "Save it as 'train_mask', 'val_mask' and 'test_mask', or give it another name."
        )
    masks = [_masks(archive, key, num_nodes) for key in keys]
    counts = [len(mask) for mask in masks]
    if len(set(counts) - {1}) > 1:
        raise InputError(
            f"{archive.path} has {counts[0]} train, {counts[1]} validation and {counts[2]} test "
            "masks. Give as many of each, or a single one that all splits share."
        )
    return [Split(*parts) for parts in np.stack(np.broadcast_arrays(*masks), axis=1)]


def _key_of(archive: Archive, part: int, is_needed: bool) -> str | None:
    """A mask goes before a list of nodes."""
    keys = sorted(key for key in archive if part_named(key) == part)
    return next(iter([key for key in keys if "mask" in key.lower()] or keys * is_needed), None)


def _from_words(archive: Archive, num_nodes: int) -> Split | None:
    if "split" not in archive or (cells := archive.unless_pickled("split")) is None:
        return None
    words, codes = np.unique(cells.astype(str), return_inverse=True)
    if codes.shape != (num_nodes,) or not {loose(word) for word in words} <= {"", *PARTS}:
        archive.unread.append("split")
        return None
    return split_of(np.array([PARTS.get(loose(word), -1) for word in words])[codes])


def _masks(archive: Archive, key: str | None, num_nodes: int) -> np.ndarray:
    """`[splits, nodes]`. PyG saves several splits as columns, and Yandex as rows."""
    if key is None:
        return np.zeros((1, num_nodes), bool)
    masks = np.atleast_2d(archive[key])
    if "mask" not in key.lower() and masks.dtype.kind in "iu" and num_nodes not in masks.shape:
        if masks.size and not 0 <= masks.min() <= masks.max() < num_nodes:
            raise InputError(f"{archive.where(key)} must list nodes from 0 to {num_nodes - 1}.")
        lists = masks.T if masks.shape[1] == 1 else masks
        return np.array([np.isin(np.arange(num_nodes), nodes) for nodes in lists])
    if masks.shape[0] == num_nodes and (masks.shape[1] != num_nodes or key.endswith("_mask")):
        masks = masks.T
    if masks.shape[1:] != (num_nodes,) or not np.isin(masks, (0, 1)).all():
        raise InputError(
            f"{archive.where(key)} must be true or false for each of the {num_nodes:,} nodes, "
            f"but is {masks.dtype} of shape {archive[key].shape}."
        )
    return masks.astype(bool)
