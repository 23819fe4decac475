"""Draws seeded splits of nodes and links, and completes the splits that files give.

A split has three *parts*, training, validation and test, which are numbered 0, 1 and 2. Each is a
boolean mask, and an unlabelled node is in none of them.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jax_filler.datasets.names import loose
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError, check_positive
from jax_filler.graph import Graph, GraphLike, Split
from jax_filler.graph.pairs import codes
from jax_filler.support import sets

_TRAIN, _VALIDATION, _TEST = range(3)
_DEFAULT_SHARES = (0.1, 0.1, 0.8)
_SHARES_OF_A_TRAINING_SET = (0.8, 0.1, 0.1)
PARTS = {
    **dict.fromkeys(["train", "training"], _TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], _VALIDATION),
    **dict.fromkeys(["test", "testing"], _TEST),
}
_AFFIX = "(?:masks?|idx|index|indices|set|split|nodes)"
_PART_NAME = re.compile(f"(?:{_AFFIX}|is|in)?({'|'.join(PARTS)}){_AFFIX}?")


def part_named(name: str) -> int | None:
    """Returns the index in a `Split` of the part that a name such as `val_mask` stands for."""
    match = _PART_NAME.fullmatch(loose(name.partition(":")[0]))
    return PARTS[match[1]] if match else None


def split_of(parts: np.ndarray) -> Split:
    """Makes a `Split` from each node's index of a part. Any other number puts it in no mask."""
    return Split(parts == _TRAIN, parts == _VALIDATION, parts == _TEST)


def per_class_split(
    labels: ArrayLike,
    seed: int,
    *,
    train_per_class: int = 20,
    validation_per_class: int | None = None,
    validation: int | None = None,
    test: int | None = None,
) -> Split:
    """Draws a fixed number of training nodes from each class, as the FILLER paper does.

    The paper takes `validation=500, test=1000` on citation graphs, and the defaults on the others.

    Args:
        labels: `[nodes]` integers, negative for an unlabelled node.
        seed: Decides which nodes are drawn.
        train_per_class: Training nodes from each class.
        validation_per_class: Validation nodes from each class; 30 unless `validation` is given.
        validation: Validation nodes in all, drawn without regard to class.
        test: Test nodes in all; by default every labelled node that is left.

    Example:
        >>> split = jf.datasets.per_class_split(data.labels, 0, validation=500, test=1000)
        >>> [int(mask.sum()) for mask in split]
        [120, 500, 1000]
    """
    labels, rng = _checked(labels), _generator(seed)
    if validation is not None and validation_per_class is not None:
        raise InputError("Give validation or validation_per_class, not both.")
    for name, count in [
        ("train_per_class", train_per_class),
        ("validation_per_class", validation_per_class),
        ("validation", validation),
        ("test", test),
    ]:
        if count is not None:
            check_positive(name, count)
    per_class = train_per_class + (0 if validation else validation_per_class or 30)

    part = np.full(len(labels), -1)
    for members in _shuffled_classes(labels, rng):
        if len(members) < per_class:
            raise InputError(
                f"Class {labels[members[0]]} has {counted(len(members), 'node')}, but the split "
                f"takes {per_class} from each class. Take fewer, or use a stratified split."
            )
        part[members[:train_per_class]] = _TRAIN
        part[members[train_per_class:per_class]] = _VALIDATION

    rest = rng.permutation(np.flatnonzero((labels >= 0) & (part < 0)))
    needed = (validation or 0) + (test or 1)
    if len(rest) < needed:
        raise InputError(
            f"Taking {per_class} from each class leaves {counted(len(rest), 'labelled node')}, "
            f"but the split needs {needed:,} more. Take fewer, or use a stratified split."
        )
    part[rest[: validation or 0]] = _VALIDATION
    part[rest[validation or 0 :][:test]] = _TEST
    return split_of(part)


def stratified_split(
    labels: ArrayLike, seed: int, *, train: float = 0.1, validation: float = 0.1
) -> Split:
    """Draws the same shares of each class for training and validation, and tests on the rest.

    Every class has a training node, and a class with three nodes or more is in all three parts.

    Example:
        >>> split = jf.datasets.stratified_split(np.arange(100) % 2, 0, train=0.6, validation=0.2)
        >>> [int(mask.sum()) for mask in split]
        [60, 20, 20]
    """
    labels = _checked(labels)
    _check_shares(train=train, validation=validation)
    masks = _divide(labels, (train, validation, 1 - train - validation), _generator(seed))
    if not all(mask.any() for mask in masks):
        raise _too_few(labels)
    return Split(*masks)


def link_split(
    graph: GraphLike, seed: int, *, validation: float = 0.05, test: float = 0.1
) -> tuple[np.ndarray, Split]:
    """Returns the `labels` and the `split` for `task="link"`: each linked pair once, and masks.

    The pairs are the same for every seed. Which node of a pair comes first is as good as random.
    `graph.without_links(pairs[~split.train])` is what a fit or a prediction may see.

    Example:
        >>> pairs, split = jf.datasets.link_split(data.graph, seed=0)
        >>> pairs.shape, int(split.test.sum())
        ((4678, 2), 468)
    """
    _check_shares(validation=validation, test=test)
    plain = graph.to_graphs_tuple() if isinstance(graph, Graph) else graph
    senders, receivers = np.asarray(plain.senders), np.asarray(plain.receivers)
    distinct = sets.distinct(codes(senders, receivers)[senders != receivers])
    if len(distinct) < 3:
        raise InputError(
            f"Link prediction needs at least 3 edges, but the graph has {len(distinct)}."
        )
    pairs = np.random.default_rng(0).permuted(np.column_stack(np.divmod(distinct, 2**32)), axis=1)
    held_out = [max(round(share * len(pairs)), 1) for share in (validation, test)]
    ranks = np.random.default_rng(seed).permutation(len(pairs))
    part = np.searchsorted(np.cumsum(held_out), ranks, "right")
    return pairs, Split(part == 2, part == 0, part == 1)


def strata(labels: np.ndarray) -> np.ndarray:
    """Returns the class `[nodes]` by which a split is stratified, negative if unlabelled.

    Labels `[nodes, columns]` have no classes, so every node with a known value counts as class 0.
    """
    return np.where(np.isnan(labels).all(axis=1), -1, 0) if labels.ndim == 2 else labels


def usable_splits(
    given: Sequence[Split], labels: np.ndarray
) -> tuple[Split, tuple[Split, ...], list[str]]:
    """Returns `Dataset.split`, `Dataset.own_splits`, and notes on what was changed."""
    labels, notes = strata(labels), []
    if unlabelled := int(np.sum(labels < 0)):
        notes.append(f"Kept {counted(unlabelled, 'unlabelled node')} in the graph, in no split.")
    completed = [complete_split(split, labels) for split in given if np.any(split)]
    if not completed:
        return stratified_split(labels, seed=0), (), notes
    notes += dict.fromkeys(note for _, split_notes in completed for note in split_notes)
    own_splits = tuple(split for split, _ in completed)
    return own_splits[0], own_splits, notes


def complete_split(split: Split, labels: np.ndarray) -> tuple[Split, list[str]]:
    """Makes a given split usable, and says how.

    Unlabelled nodes leave it. An empty part is drawn from the labelled nodes that are in no part,
    or failing that from the first part that has nodes.
    """
    labelled, notes = labels >= 0, []
    if dropped := np.sum(np.any(split, axis=0) & ~labelled):
        notes.append(f"Took {counted(dropped, 'unlabelled node')} out of the split.")
    masks = [np.asarray(mask) & labelled for mask in split]
    empty = [part for part, mask in enumerate(masks) if not mask.any()]
    if not empty:
        return Split(*masks), notes

    pools = [(np.asarray(labelled & ~np.any(masks, axis=0)), empty, "nodes that had no split")]
    pools += [
        (masks[donor], sorted([donor, *empty]), f"{Split._fields[donor]} nodes")
        for donor in range(3)
        if donor not in empty
    ]
    for pool, parts, origin in pools:
        shares = _SHARES_OF_A_TRAINING_SET if pool is masks[_TRAIN] else _DEFAULT_SHARES
        drawn = _divide(np.where(pool, labels, -1), [shares[part] for part in parts], _generator(0))
        if all(mask.any() for mask in drawn):
            for part, mask in zip(parts, drawn, strict=True):
                masks[part] = mask
            filled = [counted(masks[part].sum(), f"{Split._fields[part]} node") for part in empty]
            notes.append(f"Completed the split: drew {' and '.join(filled)} from the {origin}.")
            return Split(*masks), notes
    raise _too_few(labels)


def _divide(
    labels: np.ndarray, weights: Sequence[float], rng: np.random.Generator
) -> list[np.ndarray]:
    """Divides the labelled nodes into one mask for each of the `weights`, class by class.

    Each mask gets a share of every class in proportion to its weight. A class that is too small for
    all masks goes to the first, and then to those with the fewest nodes so far.
    """
    shares = np.asarray(weights) / np.sum(weights)
    part, totals = np.full(len(labels), -1), np.zeros(len(shares), int)
    for members in _shuffled_classes(labels, rng):
        if len(members) < len(shares):
            sizes = np.zeros(len(shares), int)
            sizes[0] = 1
            sizes[1 + np.argsort(totals[1:], kind="stable")[: len(members) - 1]] = 1
        else:
            sizes = np.maximum(np.rint(shares * len(members)).astype(int), 1)
            sizes[-1] = max(len(members) - sizes[:-1].sum(), 1)
            while sizes.sum() > len(members):
                sizes[sizes.argmax()] -= 1
        part[members] = np.repeat(np.arange(len(shares)), sizes)
        totals += sizes
    return [part == index for index in range(len(shares))]


def _shuffled_classes(labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the nodes of each class that has any, in random order."""
    nodes = rng.permutation(np.flatnonzero(labels >= 0))
    nodes = nodes[np.argsort(labels[nodes], kind="stable")]
    return np.split(nodes, np.flatnonzero(np.diff(labels[nodes])) + 1) if len(nodes) else []


def _checked(labels: ArrayLike) -> np.ndarray:
    labels = np.asarray(labels)
    labels = strata(labels) if labels.dtype.kind == "f" else labels
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise InputError(
            f"labels must hold one integer per node, but is {labels.dtype} of shape {labels.shape}."
        )
    return labels


def _check_shares(**shares: float) -> None:
    if not (min(shares.values()) > 0 and sum(shares.values()) < 1):
        raise InputError(
            f"The {' and '.join(shares)} shares must be above 0 and add up to less than 1, "
            f"but are {' and '.join(map(str, shares.values()))}."
        )


def _generator(seed: int) -> np.random.Generator:
    check_positive("seed", seed, or_zero=True)
    return np.random.default_rng(int(seed))


def _too_few(labels: np.ndarray) -> InputError:
    known = labels[labels >= 0]
    return InputError(
        f"{counted(len(known), 'labelled node')} in {counted(len(sets.distinct(known)), 'class')} "
        "cannot fill a train, a validation and a test set. Label more nodes of each class."
    )
