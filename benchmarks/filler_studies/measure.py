"""The runs. Each study gives, for one seed, a list of numbers for each of its curves."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.lab import Lab

Curves = dict[str, list[float]]

ITERATIONS = range(1, 6)
VERSIONS = {"ER-Basic": 0.0, "ER-Advanced": 1.0}
# Step sizes, each with a number of iterations. The first is the default.
SCHEDULES = ((0.2, 5), (0.2, 20), (1.0, 5))
STEP_SIZES = (0.2, 1.0)
PERTURBATIONS = (0.25, 0.5, 0.75)
SOLVERS = ("svd", "iterative", "gradient")
ARCHITECTURES: dict[str, dict[str, dict[str, object]]] = {
    "Layers": {str(depth): {"hidden": (64,) * (depth - 1)} for depth in (2, 3, 4)},
    "Hidden width": {str(width): {"hidden": (width,)} for width in (8, 64, 256)},
    "Activation": {name: {"activation": name} for name in ("relu", "gelu", "sigmoid")},
}


def iterations(lab: Lab, seed: int) -> Curves:
    """Measures Figures 1, 3 and 4: test accuracy and the two cosines after each iteration."""
    runs = [("removal", version, step) for version in VERSIONS for step in STEP_SIZES]
    curves = {}
    for scenario, version, step in [*runs, ("restoration", "ER-Advanced", STEP_SIZES[0])]:
        base, name = lab.trained(seed, scenario=scenario), f"{scenario} {version} {step}"
        curves[f"{name} 0"] = base.scores(base.params)
        for count in ITERATIONS:
            options = {"iterations": count, "step_size": step, "exponent": VERSIONS[version]}
            params, report = base.with_filler(**options)
            curves[f"{name} {count}"] = base.scores(params)
        for measure in ("stability", "robustness"):
            layers = [getattr(layer, measure) for layer in report.layers.values()]
            curves[f"{name} {measure}"] = np.mean(layers, axis=0).tolist()
    return curves


def versions(lab: Lab, seed: int) -> Curves:
    """Measures ER-Basic and ER-Advanced on validation nodes, for each of the `SCHEDULES`."""
    base = lab.trained(seed)
    curves = {"base": base.scores(base.params, "validation")}
    for step, count in SCHEDULES:
        for version, exponent in VERSIONS.items():
            options = {"iterations": count, "step_size": step, "exponent": exponent}
            params, _ = base.with_filler(**options, measure=False)
            curves[f"{version} {step} {count}"] = base.scores(params, "validation")
    return curves


def ablations(lab: Lab, seed: int) -> Curves:
    """Measures Tables 4 and 5: test accuracy by the fit's perturbation, and by its solver."""
    base = lab.trained(seed)
    options: dict[str, dict[str, object]] = {solver: {"solver": solver} for solver in SOLVERS}
    options |= {f"perturbation {p}": {"perturbation": p} for p in (*PERTURBATIONS, 1.0)}
    curves = {"base": base.scores(base.params)}
    for name, chosen in options.items():
        curves[name] = base.scores(base.with_filler(measure=False, **chosen)[0])
    return curves


def architectures(lab: Lab, seed: int) -> Curves:
    """Measures Figure 5: test accuracy with other depths, widths and activations."""
    curves = {}
    for panel, choices in ARCHITECTURES.items():
        for label, changes in choices.items():
            base = lab.trained(seed, **changes)
            curves[f"{panel} {label} base"] = base.scores(base.params)
            curves[f"{panel} {label} filler"] = base.scores(base.with_filler()[0])
    return curves


def timings(lab: Lab, seed: int) -> Curves:
    """Measures Table 6: the seconds of a fit of one iteration and of five, once compiled."""
    base, curves = lab.trained(seed), {}
    for solver in SOLVERS:
        seconds = []
        for count in (1, 1, 5, 5):  # The first of each pair compiles.
            began = time.perf_counter()
            params, _ = base.with_filler(shares_factor=False, solver=solver, iterations=count)
            jax.block_until_ready(params)
            seconds.append(time.perf_counter() - began)
        curves[solver] = seconds[1::2]
    return curves


class Study(NamedTuple):
    """A function that measures one seed, and the number of seeds that it gets by default."""

    measure: Callable[[Lab, int], Curves]
    seeds: int


STUDIES = {
    "iterations": Study(iterations, 10),
    "versions": Study(versions, 10),
    "ablations": Study(ablations, 10),
    "architectures": Study(architectures, 5),
    "timings": Study(timings, 3),
}
