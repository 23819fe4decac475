"""Each task's loss and divergence, with their gradients, beside PyTorch's."""

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.heads import head_named
from jax_filler.training import make_training_data
from tests import toy

torch = pytest.importorskip("torch")
F, ROWS = torch.nn.functional, 30
each_seed = pytest.mark.parametrize("seed", range(3))


def assert_as_torch(ours, theirs, *outputs):
    value, gradients = jax.value_and_grad(ours, range(len(outputs)))(*map(np.float32, outputs))
    tensors = [torch.tensor(own, requires_grad=True) for own in outputs]
    (expected := theirs(*tensors)).backward()
    assert value == pytest.approx(expected.item(), rel=1e-4)
    toy.assert_close(list(gradients), [own.grad.numpy() for own in tensors])


def draw(seed, width):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(ROWS, width)) * 8**seed, rng.random(ROWS) < 0.7


@each_seed
@pytest.mark.parametrize("weights", [None, "balanced", (1.0, 0.5, 4.0)])
def test_classes(seed, weights):
    rng, logits, mask = draw(seed, 3)
    head, labels = head_named("multiclass", None, weights), rng.integers(3, size=ROWS)
    statistics = head.statistics(labels, mask, None, 3)
    given = mask.sum() / (3 * np.bincount(labels[mask])) if weights == "balanced" else weights
    given = None if given is None else torch.tensor(given, dtype=torch.float64)
    assert_as_torch(
        lambda z: head.loss(z, np.where(mask, labels, -1), mask, statistics),
        lambda z: F.cross_entropy(z[mask], torch.tensor(labels[mask]), given),
        logits,
    )


@each_seed
def test_one_logit(seed):
    rng, logits, mask = draw(seed, 1)
    labels = rng.integers(2, size=ROWS)
    assert_as_torch(
        lambda z: head_named("binary").loss(z, labels, mask, None),
        lambda z: F.binary_cross_entropy_with_logits(z[mask, 0], torch.tensor(1.0 * labels[mask])),
        logits,
    )


@each_seed
def test_several_labels_with_gaps_and_weights(seed):
    rng, logits, mask = draw(seed, 3)
    labels = np.where(rng.random((ROWS, 3)) < 0.2, np.nan, rng.integers(2, size=(ROWS, 3)))
    weights, known = np.array([1.0, 2.0, 5.0]), mask[:, None] & ~np.isnan(labels)
    options = {"pos_weight": torch.tensor(weights), "reduction": "none"}
    truth = torch.tensor(np.nan_to_num(labels))
    assert_as_torch(
        lambda z: head_named("multilabel").loss(z, labels, mask, weights),
        lambda z: F.binary_cross_entropy_with_logits(z, truth, **options)[known].mean(),
        logits,
    )


@each_seed
def test_values_by_their_own_spread(seed):
    rng, outputs, mask = draw(seed, 2)
    values = np.where(rng.random((ROWS, 2)) < 0.2, np.nan, rng.normal(size=(ROWS, 2)) * [1, 1000])
    head, known = head_named("regression"), mask[:, None] & ~np.isnan(values)
    spread, truth = torch.tensor(np.nanstd(values[mask], axis=0)), torch.tensor(values)
    assert_as_torch(
        lambda z: head.loss(z, values, mask, head.statistics(values, mask, None, 2)),
        lambda z: F.mse_loss((z / spread)[known], (truth / spread)[known]),
        outputs,
    )


def test_links_against_the_non_links_of_some_shift():
    graph, head = toy.problem().graph, head_named("link")
    pairs, split = jf.datasets.link_split(graph, 0)
    task = make_training_data(graph, pairs, split, (), None, head, 4)
    embeddings = np.random.default_rng(0).normal(size=(60, 4))
    receivers, senders = np.r_[pairs[split.train], pairs[split.train, ::-1]].T
    z = torch.tensor(embeddings)

    def part(others, label):
        logits = (z[receivers] * z[others]).sum(1)[others != receivers]
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label)).item()

    by_shift = np.array([part(senders, 1) + part((senders + s) % 60, 0) for s in range(1, 60)]) / 2
    loss = jax.jit(head.training_loss)
    found = [loss(np.float32(embeddings), task, jax.random.key(seed)) for seed in range(8)]
    gaps = np.abs(np.subtract.outer(np.array(found), by_shift))
    assert gaps.min(axis=1).max() < 1e-5
    assert len(set(gaps.argmin(axis=1))) > 4


@pytest.mark.parametrize(("task", "width"), [("multiclass", 4), ("binary", 1), ("multilabel", 3)])
def test_divergences_are_kl(task, width):
    rng, first, mask = draw(0, width)
    kind = (
        torch.distributions.Categorical if task == "multiclass" else torch.distributions.Bernoulli
    )
    assert_as_torch(
        lambda p, q: head_named(task).divergence(p, q, mask),
        lambda p, q: torch.distributions.kl_divergence(kind(logits=p), kind(logits=q))[mask].mean(),
        first,
        rng.normal(size=first.shape),
    )
