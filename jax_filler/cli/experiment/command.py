"""Runs one experiment from start to end, from the parsed flags to the printed tables and files.

It finds or creates the result folder, runs the seeds that the folder lacks, prints and plots the
results, and saves the model to deploy.
"""

import argparse
import contextlib
import platform
import sys
import textwrap
from collections.abc import Mapping, Sequence
from importlib import metadata
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jax_filler import ops
from jax_filler.cli.experiment.deployment import deploy
from jax_filler.cli.experiment.fitting import Fitter
from jax_filler.cli.experiment.flags import given_settings
from jax_filler.cli.experiment.folder import ResultFolder, default_path, unfinished_runs
from jax_filler.cli.experiment.machine import Machine
from jax_filler.cli.experiment.manifest import Manifest, checksums
from jax_filler.cli.experiment.reading import load_dataset
from jax_filler.cli.experiment.results import SeedResult
from jax_filler.cli.experiment.runner import run_seeds
from jax_filler.cli.experiment.settings import Settings
from jax_filler.cli.experiment.setup import Setup, set_up
from jax_filler.cli.experiment.tables import format_results
from jax_filler.cli.experiment.verdict import closing_lines, predict_line, row_to_deploy
from jax_filler.errors import InputError, check_choice
from jax_filler.support.progress import Line, working
from jax_filler.training import memory
from jax_filler.version import __version__


def run_experiment(arguments: argparse.Namespace) -> tuple[Settings, list[SeedResult]]:
    """Runs or resumes the experiment, and returns its full settings and each seed's result.

    With several hosts, only the first one prints, writes files and has all the results.
    """
    given = given_settings(arguments)
    Settings(**given)  # checks the flags before anything is loaded
    check_choice("back end", arguments.backend, ops.BACKENDS)
    machine = Machine.from_flags(arguments)
    setup, manifest, folder = _open(given, arguments, machine)
    settings, metric = setup.settings, setup.head.metric
    line = Line(quiet=arguments.quiet or not folder.writes, logs=True)
    guard = contextlib.nullcontext() if arguments.no_memory_check else memory.guarded()
    with folder.claimed(manifest, settings, setup.loaded), guard:
        folder.check_names(setup.dataset)
        by_seed = _resumable(folder, settings, arguments.quiet)
        if folder.writes:
            print(_header(setup, manifest.environment), end="\n\n", flush=True)
        fitter = Fitter(setup, machine)
        with working(line=line):
            first_models = run_seeds(fitter, folder, by_seed, meanwhile=_plots)
        results = [by_seed[seed] for seed in sorted(by_seed)]
        row = row_to_deploy(settings, results, metric) if folder.writes else None
        if folder.writes:
            print(format_results(settings, results, metric), end="\n\n", flush=True)
            _save_plots(setup, folder, results, row)
        with working(line=line):
            path = deploy(fitter, folder, row, first_models, arguments.data_dir)
    if folder.writes:
        print(f"Results, plots and models are in {folder.path}", end="\n\n")
        print(*map(_wrap, closing_lines(settings, results, metric, row, path)), sep="\n")
        if row is not None:
            print(predict_line(settings, path, arguments.data_dir))
    return settings, results


def _open(
    given: Mapping[str, Any], arguments: argparse.Namespace, machine: Machine
) -> tuple[Setup, Manifest, ResultFolder]:
    """Sets up the experiment that these flags began earlier, or else a new one."""
    out, writes = arguments.out, jax.process_index() == 0
    for folder in [ResultFolder(out, writes)] if out else unfinished_runs(given):
        if folder.has_work:
            setup, difference = _resumed(folder.manifest(), given, arguments)
            if setup is not None:
                return setup, _manifest(setup, given, machine), ResultFolder(folder.path, writes)
            folder.refuse_if(difference if out else None)
    setup = set_up(given, load_dataset(Settings(**given), arguments.data_dir), arguments.backend)
    manifest = _manifest(setup, given, machine)
    return setup, manifest, ResultFolder(out or default_path(manifest), writes)


def _resumed(
    stored: Manifest, given: Mapping[str, object], arguments: argparse.Namespace
) -> tuple[Setup | None, str | None]:
    """Tries to set up a stored experiment again with the `given` flags.

    Returns the setup and None, or else None and a phrase that says how the flags or their data
    differ from the stored ones.
    """
    difference = None
    for flags in stored.completions(given):
        try:
            dataset = load_dataset(Settings(**flags), arguments.data_dir)
        except InputError:
            if difference is None:
                raise
            continue  # These flags cannot read the data, so the stored run did not use them.
        if not (difference := stored.data_difference(dataset)):
            setup = set_up(flags, dataset, arguments.backend)
            difference = stored.settings_difference(setup.settings)
            return None if difference else setup, difference
    return None, difference


def _manifest(setup: Setup, given: Mapping[str, object], machine: Machine) -> Manifest:
    """Returns the experiment's manifest, after deciding whether to partition the graph.

    The decision is stored in `setup.parts`. It is made here because the manifest records it.
    """
    setup.parts = machine.parts_for(setup.settings, setup.dataset.graph)
    index: Any = setup.graph.parts.index
    environment = {
        "device": str(machine) + ", each with a part of the graph" * bool(setup.parts),
        "sparse_product": ops.describe_backend(index.local if setup.parts else index),
        "jax_filler": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")},
    }
    settings = dict(vars(setup.settings))
    defaulted = [name for name in settings if name not in given]
    return Manifest(setup.name, settings, defaulted, checksums(setup.loaded), environment)


def _resumable(folder: ResultFolder, settings: Settings, quiet: bool) -> dict[int, SeedResult]:
    """Returns the results of the finished seeds whose models are all still in the folder."""
    finished = folder.finished()
    kept = {seed: result for seed, result in finished.items() if not folder.lacks_a_model(result)}
    if finished and not quiet:
        text = f"Resuming: {len(kept)} of {settings.seeds} seeds are finished."
        if lost := sorted(finished.keys() - kept.keys()):
            text += f" Running the seeds {lost} again, since models of theirs are missing."
        print(_wrap(text), file=sys.stderr, flush=True)
    return kept


def _header(setup: Setup, environment: Mapping[str, str]) -> str:
    """Returns the text that describes the data, task, model and machine before a run starts."""
    settings, dataset = setup.settings, setup.dataset
    nodes, features = np.shape(dataset.graph.nodes)
    batching = "the whole graph" if settings.batching == "full" else "sampled batches"
    lines = [
        f"{setup.name}: {nodes:,} nodes, {len(dataset.graph.senders):,} directed edges, "
        f"{features:,} features{dataset.outputs_phrase}.",
        *dataset.notes,
        *setup.notes,
        f"Task: {setup.head.name}{'' if settings.task else ' (inferred; see --task)'}, "
        f"scored by {setup.head.metric.name}.",
        f"{settings.model.upper()} with hidden widths {list(settings.hidden)}, {settings.protocol} "
        f"protocol, trained on {batching} (--batching {settings.batching}).",
        f"Running on {environment['device']}. Sparse product: {environment['sparse_product']}.",
    ]
    if dataset.stand_in:
        lines.append("These features are stand-ins: the accuracy below is not the real dataset's.")
    return "\n".join(map(_wrap, lines))


def _plots() -> ModuleType:
    """Imports `plots` late, since Matplotlib takes as long to import as a small seed to run."""
    from jax_filler.cli.experiment import plots

    return plots


def _save_plots(
    setup: Setup, folder: ResultFolder, results: Sequence[SeedResult], row: str | None
) -> None:
    plots = _plots()
    figure = plots.accuracy_figure(setup.name, setup.settings, results, setup.head.metric, row)
    plots.save_figure(figure, folder.path / "accuracy.png")
    if results[0].terms:
        plots.save_figure(plots.terms_figure(results[0]), folder.path / "terms.png")


def _wrap(text: str) -> str:
    return textwrap.fill(
        text, 79, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
