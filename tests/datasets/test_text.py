import collections
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jax_filler as jf
from jax_filler.cli.experiment.manifest import Manifest
from jax_filler.cli.experiment.settings import Settings, load_dataset
from jax_filler.datasets import FeatureTransform, from_tables, limits, match_features, matrices
from jax_filler.errors import InputError

SAMPLES = Path(__file__).parents[1] / "samples"
ROWS = np.arange(120)
EDGES = pd.DataFrame({"source": ROWS[:-1], "target": ROWS[1:]})
WORDS = [first + last for first in ("ba", "do", "ki", "lu", "me") for last in "bcdfgklmnprstvwz"]


def sentences(seed, length=8):
    rng, shares = np.random.default_rng(seed), 1 / np.arange(1, len(WORDS) + 1)
    return [" ".join(rng.choice(WORDS, length, p=shares / shares.sum())) for _ in ROWS]


NODES = pd.DataFrame({"id": ROWS, "label": ROWS % 2, "title": sentences(0), "size": ROWS % 7 / 3})


def by_hand(texts, training):
    documents = collections.Counter(word for text in training for word in set(text.split()))
    words = sorted(word for word, count in documents.items() if 1 < count < len(training) - 1)
    counts = np.array([[text.split().count(word) for word in words] for text in texts])
    weighted = np.log1p(counts) * np.log([len(training) / (1 + documents[word]) for word in words])
    lengths = np.linalg.norm(weighted, axis=1, keepdims=True)
    return words, weighted / np.where(lengths > 0, lengths, 1)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(matrices, "ALWAYS_DENSE", 100)


@pytest.mark.parametrize("seed", range(3))
def test_words_equal_tf_idf_by_hand_and_other_columns_stay(seed):
    texts = sentences(seed)
    typed = [text.title().replace(" ", ", ", 1).replace("a", "á", seed) + "!" for text in texts]
    data = from_tables(NODES.assign(title=typed).sample(frac=1, random_state=seed), EDGES)
    words, expected = by_hand(texts, texts)
    assert data.feature_names == ("size", *(f"title: {word}" for word in words))
    assert isinstance(data.graph.nodes, np.ndarray)
    np.testing.assert_allclose(data.graph.nodes, np.c_[NODES["size"], expected], atol=1e-6)
    assert f"TF-IDF of {len(words)} words: 'title'" in " ".join(data.notes)


def test_a_split_by_time_takes_words_and_weights_from_the_training_period():
    texts = [*NODES.title[:90], *(NODES.title[90:] + " novel")]
    data = from_tables(NODES.assign(title=texts, day=ROWS), EDGES, time="day")
    words, expected = by_hand(texts, np.array(texts)[data.split.train])
    assert "novel" not in words
    np.testing.assert_allclose(data.graph.nodes[:, 1:], expected, atol=1e-6)


def test_a_saved_model_reads_new_text_as_in_training(tmp_path):
    jf.save(tmp_path / "m", {"w": np.zeros(1)}, columns=from_tables(NODES, EDGES).columns)
    saved, texts = jf.load(tmp_path / "m"), ["unheard of", "", *sentences(1)[2:]]
    later = from_tables(NODES.assign(title=texts), EDGES, columns=saved.columns)
    expected = by_hand(texts, NODES.title)[1]
    np.testing.assert_allclose(match_features(later, saved.feature_names)[:, 1:], expected, 1e-5)
    assert "'title' has no word from training in 2 rows" in " ".join(later.notes)
    refitted = from_tables(NODES.assign(title=[NODES.title[0], *NODES.title[:-1]]), EDGES)
    with pytest.raises(InputError, match=r"columns=saved.columns"):
        match_features(refitted, saved.feature_names)


def test_a_model_from_before_words_gets_none(large):
    before = from_tables(NODES, EDGES, text=())
    assert from_tables(NODES, EDGES, columns=before.columns).feature_names == ("size",)
    matched = match_features(from_tables(NODES, EDGES), before.columns)
    np.testing.assert_array_equal(matched, before.graph.nodes)


def test_a_large_vocabulary_stays_sparse_with_the_same_values(monkeypatch):
    tables = {"items": NODES.drop(columns="label").assign(size=ROWS * 1e3), "edges": EDGES}
    dense = [from_tables(NODES, EDGES), from_tables(**tables)]
    monkeypatch.setattr(matrices, "ALWAYS_DENSE", 100)
    for small, data in zip(dense, [from_tables(NODES, EDGES), from_tables(**tables)], strict=True):
        assert isinstance(data.graph.nodes, scipy.sparse.csr_array)
        np.testing.assert_array_equal(data.graph.nodes.toarray(), small.graph.nodes)
        assert repr(data) == repr(small)


@pytest.mark.parametrize("kind", ["binarise", "row-normalise", "standardise"])
def test_preprocessing_keeps_sparse_features_sparse(large, kind):
    features = from_tables(NODES.assign(size=1e3 + ROWS % 7), EDGES, scale=False).graph.nodes
    transform = FeatureTransform.fit(kind, features, ROWS < 60)
    found = transform(features)
    assert found.nnz < 0.3 * np.prod(features.shape)
    np.testing.assert_allclose(found.toarray(), transform(features.toarray()), atol=1e-6)
    expected = FeatureTransform.fit(kind, features.toarray(), ROWS < 60)(features.toarray())
    np.testing.assert_allclose(found.toarray()[:, 0], expected[:, 0], atol=1e-6)


def test_the_commonest_words_are_kept(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORDS", 3)
    assert from_tables(NODES, EDGES).columns.features[-1].words == tuple(WORDS[:3])


PAIRS = [text.title() for text in sentences(2, length=2)]


@pytest.mark.parametrize(
    ("name", "cells", "is_prose"),
    [
        ("what", sentences(1), True),
        ("Title", PAIRS, True),
        ("product_name", PAIRS, True),
        ("tags", [text.replace(" ", "|") for text in sentences(1)], True),
        (
            "内容",
            ["".join(chr(0x4E00 + WORDS.index(w)) for w in s.split()) for s in sentences(1)],
            True,
        ),
        ("name", PAIRS, False),
        ("customer", [f"{pair} van Dam" for pair in PAIRS], False),
        ("address", sentences(1), False),
        ("review_id", [text.replace(" ", "-") for text in sentences(1)], False),
        ("ref", [text.replace(" ", "-") for text in sentences(1)], False),
        ("content", ["https://a.example/" + s.replace(" ", "/") for s in sentences(1)], False),
        ("contact", [s.replace(" ", ".") + "@a.example" for s in sentences(1)], False),
        (
            "remark",
            [f"{s} is {['fine', 'fraud'][r % 2]}" for r, s in enumerate(sentences(1))],
            False,
        ),
    ],
)
def test_only_prose_is_read_unless_asked(name, cells, is_prose):
    nodes = NODES.drop(columns="title").assign(**{name: cells})
    data = from_tables(nodes, EDGES)
    assert (len(data.feature_names) > 1) == is_prose
    (note,) = (note for note in data.notes if repr(name) in note)
    assert note.startswith("Read") if is_prose else "--text-columns" in note
    assert from_tables(nodes, EDGES, text=name).columns.features[-1].kind == "text"


def test_words_with_vowel_signs_stay_whole():
    data = from_tables(
        NODES.assign(title=["किताब पानी", "किताब हवा", "पानी"] * 40), EDGES, text="title"
    )
    assert data.columns.features[-1].words == ("किताब", "पानी", "हवा")


def test_a_stored_vocabulary_finds_the_words_that_it_did():
    """It was fitted on six titles, of which three had `noir` and two each of the other words."""
    columns = jf.load(SAMPLES / "version-3-words.safetensors").columns
    items = pd.DataFrame({"id": [7], "title": ["NOIR, noir: x_ray café 北京 किताब?"]})
    edges = pd.DataFrame({"user": [1], "item": [7]})
    data = from_tables(items=items, edges=edges, columns=columns)
    weights = np.full(6, np.log(2) * np.log(6 / 3))
    weights[1] = np.log(3) * np.log(6 / 4)
    expected = [[1, *[0] * 7], [0, 1, *weights / np.linalg.norm(weights)]]
    np.testing.assert_allclose(data.graph.nodes, expected, atol=1e-6)


def test_a_run_from_before_words_resumes_without_them(tmp_path):
    stored = Manifest.read(SAMPLES / "unfinished-tables-2" / "settings.json")
    nodes = pd.read_csv(SAMPLES / "accounts" / "nodes.csv")
    nodes.assign(title=np.resize(sentences(0) + sentences(1), 400)).to_csv(
        tmp_path / "n.csv", index=False
    )
    given = {"nodes": tmp_path / "n.csv", "edges": SAMPLES / "accounts" / "edges.csv"}
    for flags, is_same in ((stored.defaults | given, True), (given, False)):
        assert (stored.data_difference(load_dataset(Settings(**flags), None)) is None) == is_same
