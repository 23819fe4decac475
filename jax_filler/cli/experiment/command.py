"""Runs one experiment from start to end, from the parsed flags to the printed tables and files.

It finds or creates the result folder, runs the rows that the folder lacks, prints and plots the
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

import jax
import numpy as np

from jax_filler.cli.experiment.backlog import take_stock
from jax_filler.cli.experiment.comparison import compare_folders
from jax_filler.cli.experiment.deployment import deploy
from jax_filler.cli.experiment.fitting import Fitter
from jax_filler.cli.experiment.flags import given_settings
from jax_filler.cli.experiment.folder import ResultFolder, default_path
from jax_filler.cli.experiment.machine import Machine
from jax_filler.cli.experiment.manifest import Manifest, checksums
from jax_filler.cli.experiment.results import SeedResult, finished_rows
from jax_filler.cli.experiment.runner import run_seeds
from jax_filler.cli.experiment.settings import Settings, load_dataset
from jax_filler.cli.experiment.setup import Setup, set_up
from jax_filler.cli.experiment.tables import format_results
from jax_filler.cli.experiment.verdict import closing_lines, predict_line, row_to_deploy
from jax_filler.errors import InputError
from jax_filler.support.progress import Line, working
from jax_filler.training import memory
from jax_filler.version import __version__


def carry_out(arguments: argparse.Namespace) -> None:
    """Does what the parsed flags ask for: it compares folders, or else runs an experiment."""
    if not arguments.compare:
        run_experiment(arguments)
    elif given_settings(arguments) or arguments.rerun or arguments.out:
        raise InputError("--compare only prints what its folders hold. Leave out the other flags.")
    else:
        print(compare_folders(arguments.compare))


def run_experiment(arguments: argparse.Namespace) -> tuple[Settings, list[SeedResult]]:
    """Runs or resumes the experiment, and returns its full settings and each seed's result.

    With several hosts, only the first one prints, writes files and has all the results.
    """
    Settings(**given_settings(arguments))  # checks the flags before anything is loaded
    machine = Machine.from_flags(arguments)
    setup, manifest, folder = _open(arguments, machine)
    settings, metric = setup.settings, setup.head.metric
    line = Line(quiet=arguments.quiet or not folder.writes, logs=True)
    guard = contextlib.nullcontext() if arguments.no_memory_check else memory.guarded()
    with folder.claimed(manifest), guard:
        backlog = take_stock(folder, setup, machine, arguments.rerun)
        if backlog.notes and not arguments.quiet:
            print(_wrap(" ".join(backlog.notes)), file=sys.stderr, flush=True)
        if folder.writes:
            print(_header(setup, manifest.environment), end="\n\n", flush=True)
        fitter = Fitter(setup, machine)
        with working(line=line):
            first_models = run_seeds(fitter, folder, backlog, meanwhile=_plots)
        results = finished_rows(backlog.results)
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


def _open(arguments: argparse.Namespace, machine: Machine) -> tuple[Setup, Manifest, ResultFolder]:
    """Sets up the experiment, and returns it with its manifest and its folder.

    If `--out` names a folder with earlier work, the flags that are not given keep the values that
    they had there, whatever this release's defaults are.
    """
    out, given = arguments.out, given_settings(arguments)
    flags = dict(given)
    if out and ResultFolder(out).has_work:
        if arguments.rerun:  # A rerun adds no rows, unless --methods asks for them.
            flags.setdefault("methods", ())
        flags = ResultFolder(out).manifest().defaults | flags
    setup = set_up(flags, load_dataset(Settings(**flags), arguments.data_dir))
    setup.prepare = machine.preparation(setup.settings, setup.dataset.graph)
    environment = {
        **machine.describe(setup.graph),
        "jax_filler": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")},
    }
    settings = dict(vars(setup.settings))
    defaulted = [name for name in settings if name not in given]
    manifest = Manifest(setup.name, settings, defaulted, checksums(setup.loaded), environment)
    return setup, manifest, ResultFolder(out or default_path(manifest), jax.process_index() == 0)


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
