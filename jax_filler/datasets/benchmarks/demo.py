"""Generates a small citation graph, with which the package can be tried without a download."""

import numpy as np

from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.splits import per_class_split

_PAPERS = 2000
_FIELD_SHARES = (0.24, 0.2, 0.17, 0.15, 0.13, 0.11)
_VOCABULARY = 300
_MEAN_WORDS = 16
_SHARE_OF_FIELD_WORDS = 0.2
_MEAN_CITATIONS = 2.4
_SHARE_WITHIN_FIELD = 0.65


def generate() -> RawGraph:
    """Returns papers that cite earlier ones, mostly in their field, and use some of its words."""
    rng = np.random.RandomState(0)  # Unlike a Generator's, its stream is the same in every NumPy.
    fields = rng.choice(len(_FIELD_SHARES), _PAPERS, p=_FIELD_SHARES)
    citing, cited = _citations(fields, rng)
    return RawGraph(
        features=_bags_of_words(fields, rng),
        sources=np.concatenate([citing, cited]),
        targets=np.concatenate([cited, citing]),
        labels=fields,
        splits=[per_class_split(fields, seed=0, validation=500, test=1000)],
    )


def _citations(fields: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Draws `[2, citations]`. Every paper but the first cites one, so the graph is connected."""
    fame = 1 + rng.pareto(2.5, _PAPERS)
    citing = np.repeat(np.arange(1, _PAPERS), 1 + rng.poisson(_MEAN_CITATIONS - 1, _PAPERS - 1))
    draws = rng.random_sample(len(citing))
    within_field = rng.random_sample(len(citing)) < _SHARE_WITHIN_FIELD

    all_fame = np.cumsum(fame)
    cited = np.searchsorted(all_fame, draws * all_fame[citing - 1])
    for field in range(len(_FIELD_SHARES)):
        field_fame = np.cumsum(fame * (fields == field))
        local = within_field & (fields[citing] == field) & (field_fame[citing - 1] > 0)
        cited[local] = np.searchsorted(field_fame, draws[local] * field_fame[citing[local] - 1])
    return np.unique(np.stack([citing, cited]), axis=1)


def _bags_of_words(fields: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    paper = np.repeat(np.arange(_PAPERS), 1 + rng.poisson(_MEAN_WORDS - 1, _PAPERS))
    frequency = 1 / (np.arange(_VOCABULARY) + 20)
    word = rng.choice(_VOCABULARY, len(paper), p=frequency / frequency.sum())
    # Each field owns every sixth word.
    field_word = word - word % len(_FIELD_SHARES) + fields[paper]
    word = np.where(rng.random_sample(len(paper)) < _SHARE_OF_FIELD_WORDS, field_word, word)
    features = np.zeros((_PAPERS, _VOCABULARY), np.float32)
    features[paper, word] = 1
    return features
