"""How `harden` chooses among candidates whose outputs are given."""

from types import SimpleNamespace

import numpy as np
import pytest

from jax_filler.heads import head_named
from jax_filler.methods.harden.choice import Contest
from jax_filler.methods.harden.guards import Guards
from jax_filler.methods.harden.reference import Reference
from jax_filler.methods.harden.rehearsal import OUT_OF_RANGE

A, B = (("a", 1.0),), (("b", 1.0),)


def rehearsal(head, targets, outputs, levels=(0.0, 1.0), has_labels=True):
    nodes = np.arange(len(targets))
    degrees = np.repeat(np.float32([5, 0]), len(nodes))
    return SimpleNamespace(
        reference=Reference(head, nodes, nodes, targets, head, targets, has_labels),
        rows=np.tile(nodes, len(levels)),
        expect=("removal",),
        shifts=np.full(len(levels) * len(nodes), "removal"),
        levels=np.repeat(levels, len(nodes)),
        degrees=degrees,
        degrees_under=lambda candidate: degrees,
        candidates=lambda: list(outputs),
        outputs=outputs.get,
    )


def test_a_loss_past_the_bound_or_a_gain_by_chance_is_not_chosen():
    def logits(*right):
        hits = np.concatenate([np.roll(np.arange(200) < n, shift) for n, shift in right])
        return np.float32(np.c_[hits, ~hits])

    costly, lucky = logits((146, 0), (190, 0)), logits((151, 50), (102, 100))
    outputs = {(): logits((150, 0), (100, 0)), A: costly, B: lucky}
    given = rehearsal(head_named("multiclass"), np.zeros(200, int), outputs, has_labels=False)
    strict = Contest(given, 0.5)
    assert (strict.winner.candidate, strict.objections) == ((), {A: "the score"})
    assert Contest(given, 2.0).winner.candidate == A
    margin = strict.estimates()[0]["removal"][1.0].margin
    assert margin == pytest.approx(1.96 * (2 * 0.25 / 200) ** 0.5, rel=0.35)


def test_the_guards_see_what_a_ranking_metric_does_not():
    labels = np.int32(np.arange(2000) < 100)
    margin = np.where(labels, np.linspace(0.01, 6, 2000)[np.arange(2000) * 20 % 2000], -1.0)
    base = np.float32(np.tile(margin, 2)[:, None])
    guards = Guards(rehearsal(head_named("binary"), labels, {}), base, 0.5)
    assert guards.objection(base) is None
    assert guards.objection(base / 2) == "the log loss"
    assert guards.objection(base - 1) == "a class's recall"
    assert guards.objection(base - 0.1) is None  # two positives of 100


def test_a_regression_must_follow_the_base_model_outside_the_training_range():
    x = np.random.default_rng(0).normal(size=(100, 1))
    given = rehearsal(head_named("regression"), x, {}, levels=(0.0, OUT_OF_RANGE))
    guards = Guards(given, np.r_[x, 10 * x], 0.5)
    assert guards.objection(np.r_[x + 0.01, 10.1 * x]) is None
    assert "outside the training range" in guards.objection(np.r_[x, np.clip(10 * x, -3, 3)])
