import re

import jax
import numpy as np
import pytest

from jax_filler import InputError
from jax_filler.linalg import CUTOFF, DIRECT_MAX_WIDTH, choose_solver, factorise
from jax_filler.ops import SparseMatrix

SOLVERS = ["svd", "cholesky", "iterative"]


@jax.jit(static_argnums=2)
def solve(h, targets, solver, ridge=0.0, guess=None):
    factor = factorise(h, solver)
    return factor.solve(targets, ridge, guess), factor.rank


def problem(rows, width, density=1.0):
    rng = np.random.default_rng(rows + width)
    h = rng.normal(size=(rows, width)) * (rng.random((rows, width)) < density)
    return h.astype(np.float32), rng.normal(size=(rows, 3)).astype(np.float32)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(5000, 6), (50, 30), (20, 60)], ids=["tall", "square", "wide"])
def test_equals_the_float64_pseudoinverse_and_ridge(solver, shape):
    h, targets = problem(*shape, density=0.3)
    h64, stored = h.astype(np.float64), SparseMatrix.from_dense(h)
    expected = np.linalg.pinv(h64) @ targets
    np.testing.assert_allclose(solve(stored, targets, solver, 0.0)[0], expected, atol=2e-3)
    gram = h64.T @ h64
    damped = gram + 0.5 * np.linalg.eigvalsh(gram).mean() * np.eye(shape[1])
    expected = np.linalg.solve(damped, h64.T @ targets)
    np.testing.assert_allclose(solve(stored, targets, solver, 0.5)[0], expected, atol=2e-4)


def test_tall_input_keeps_every_direction():
    rng = np.random.default_rng(0)
    h = np.maximum(rng.normal(size=(169_343, 32)) + 1, 0).astype(np.float32)
    weights = rng.normal(size=(32, 4)).astype(np.float32)
    solution, rank = solve(h, h @ weights, "svd")
    assert rank == 32
    np.testing.assert_allclose(solution, weights, atol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_zero_repeated_and_tiny_columns_give_the_best_fit(solver):
    h, targets = problem(200, 8)
    best = h[:, :5] @ np.linalg.lstsq(h[:, :5].astype(np.float64), targets)[0]
    h[:, 5], h[:, 6], h[:, 7] = 0, h[:, 0], 1e-12 * h[:, 1]
    solution, rank = solve(h, targets, solver)
    assert rank == (5 if solver == "svd" else None)
    np.testing.assert_allclose(h @ solution, best, atol=1e-3)
    assert np.abs(solution).max() < 1


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_zero_matrix_gives_zero(solver):
    h, targets = problem(200, 8)
    np.testing.assert_array_equal(solve(0 * h, targets, solver)[0], 0)


@pytest.mark.parametrize("factor", [0.0, -3.0, 1.0])
def test_a_guess_does_not_change_the_solution(factor):
    h, targets = problem(200, 8)
    expected = np.linalg.lstsq(h.astype(np.float64), targets)[0]
    guess = (factor * expected + 0.01).astype(np.float32)
    np.testing.assert_allclose(solve(h, targets, "iterative", 0.0, guess)[0], expected, atol=1e-4)


def test_wide_input_takes_the_iterative_solver():
    assert choose_solver("auto", DIRECT_MAX_WIDTH) == "svd"
    assert choose_solver("auto", 3703) == "iterative"  # Citeseer, whose SVD a TPU compiles slowly
    assert choose_solver("svd", 10_000) == "svd"
    with pytest.raises(InputError, match="Unknown solver 'qr'"):
        choose_solver("qr", 10)


def test_wide_sparse_input_iterates_only_with_rows_to_spare():
    assert choose_solver("auto", 1433, sparse_rows=2485) == "iterative"  # Cora
    assert choose_solver("auto", 1433, sparse_rows=1500) == "svd"
    assert choose_solver("auto", 500, sparse_rows=19_717) == "svd"


def conditioned(rows, singular, seed=0):
    rng = np.random.default_rng(seed)
    left, right = (
        np.linalg.qr(rng.normal(size=(n, len(singular))))[0] for n in (rows, len(singular))
    )
    return np.float32((left * singular) @ right.T), rng.normal(size=(rows, 3)).astype(np.float32)


@pytest.mark.parametrize("rows", [200, 20_000, 300_000])
@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_the_cutoff_depends_on_neither_the_row_count_nor_the_unit(rows, unit):
    h, targets = conditioned(
        rows, unit * np.r_[np.geomspace(1, 2.1 * CUTOFF, 20), CUTOFF / 2, 1e-7, 0, 0]
    )
    solution, rank = solve(h, targets, "svd")
    assert rank == 20
    expected = np.float64(h) @ (np.linalg.pinv(np.float64(h), rcond=CUTOFF) @ targets)
    assert np.linalg.norm(np.float64(h) @ solution - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_direction_gets_a_weight_that_rounding_would_ruin(solver):
    h, targets = conditioned(2000, np.geomspace(1, 1e-6, 30))
    weights = solve(h, targets, solver)[0]
    reachable = np.linalg.qr(np.float64(h))[0].T @ targets
    assert np.linalg.norm(weights) < np.linalg.norm(reachable) / CUTOFF


def test_the_solution_does_not_jump_where_a_direction_crosses_the_cutoff():
    smallest = CUTOFF * np.geomspace(0.8, 2.5, 60)
    sizes = [np.linalg.norm(solve(*conditioned(200, np.r_[1, s]), "svd")[0]) for s in smallest]
    assert np.abs(np.diff(sizes)).max() < 0.1 * np.ptp(sizes)


def test_a_tall_matrix_is_factorised_without_a_tall_decomposition():
    program = str(jax.make_jaxpr(lambda h: factorise(h, "svd"))(np.ones((5000, 8), np.float32)))
    decompositions = [
        line for line in program.splitlines() if re.search(r"= (svd|eigh|qr)\b", line)
    ]
    assert decompositions
    assert not any("5000" in line for line in decompositions)


def test_the_iterative_solver_says_whether_it_converged():
    easy, hard = (conditioned(600, np.geomspace(1, least, 300)) for least in (0.3, 1e-4))
    assert factorise(easy[0], "iterative").solution(easy[1]).converged
    assert not factorise(hard[0], "iterative").solution(hard[1]).converged


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_gradients_equal_differences_in_float64_also_with_dead_columns(solver, ridge):
    h, targets = problem(60, 6)
    h[:, 4:] = 0
    rng = np.random.default_rng(1)
    d_h, d_targets, weights = (rng.normal(size=shape) for shape in ((60, 6), (60, 3), (6, 3)))
    d_h[:, 4:] = 0

    def exact(step):
        moved = h + step * d_h
        gram = moved.T @ moved
        damped = np.linalg.pinv(gram + ridge * np.trace(gram) / 6 * np.eye(6))
        return (weights * (damped @ moved.T @ (targets + step * d_targets))).sum()

    def ours(step):
        return (weights * solve(h + step * d_h, targets + step * d_targets, solver, ridge)[0]).sum()

    expected = (exact(1e-6) - exact(-1e-6)) / 2e-6
    assert jax.grad(ours)(0.0) == pytest.approx(expected, rel=2e-3)
    assert jax.jvp(ours, (0.0,), (1.0,))[1] == pytest.approx(expected, rel=2e-3)


def test_the_iterative_gradient_where_rows_do_not_fix_the_solution():
    h, targets = problem(20, 60)
    gradient = jax.grad(lambda targets: solve(h, targets, "iterative")[0].sum())(targets)
    np.testing.assert_allclose(gradient[:, 0], np.linalg.pinv(np.float64(h)).sum(axis=0), atol=2e-3)


@pytest.mark.parametrize(("width", "has_eigh"), [(256, True), (257, False)])
def test_no_wide_eigh_is_traced_for_a_tpu(monkeypatch, width, has_eigh):
    monkeypatch.setattr("jax_filler.ops.backends.default_platform", lambda: "tpu")
    program = jax.make_jaxpr(lambda h, y: factorise(h).solve(y))(*problem(600, width))
    assert ("eigh[" in str(program)) == has_eigh
