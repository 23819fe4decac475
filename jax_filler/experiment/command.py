"""One experiment, from parsed flags to tables and files."""

import argparse
import dataclasses
import platform
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

from jax_filler import ops
from jax_filler.errors import InputError, check_choice, check_positive
from jax_filler.evaluation.doubts import uneven_classes
from jax_filler.experiment.advice import deployment_advice
from jax_filler.experiment.execution import Execution
from jax_filler.experiment.flags import given_settings
from jax_filler.experiment.folder import ResultFolder, data_digest, default_path
from jax_filler.experiment.presets import resolve
from jax_filler.experiment.progress import Reporter, wrap
from jax_filler.experiment.reading import load_dataset
from jax_filler.experiment.results import SeedResult
from jax_filler.experiment.runner import run_seeds
from jax_filler.experiment.settings import Settings
from jax_filler.experiment.setup import Setup
from jax_filler.experiment.tables import format_results
from jax_filler.experiment.warnings import constant_warnings, validation_warnings
from jax_filler.methods.harden.reference import FEWEST_ROWS
from jax_filler.training import join_hosts, memory
from jax_filler.version import __version__


def run_experiment(arguments: argparse.Namespace) -> tuple[Settings, list[SeedResult]]:
    """Checks all that it can before it writes anything."""
    given = given_settings(arguments)
    chosen = Settings(**given)
    devices = _choose_devices(arguments)
    is_first_host = jax.process_index() == 0
    with Reporter(quiet=arguments.quiet or not is_first_host) as reporter, ExitStack() as held:
        dataset = load_dataset(chosen, arguments.data_dir)
        settings, digest = resolve(given, dataset), data_digest(dataset)
        setup = Setup(settings, dataset, arguments.backend)
        metric = reporter.metric = setup.head.metric
        del dataset  # the preprocessed copy is enough
        too_few = _too_few_for_auto(setup)
        if too_few and "auto" in settings.methods:
            raise InputError(too_few)
        if "methods" not in given and not too_few:
            settings = setup.settings = _with_auto(setup, digest, arguments.out)
        folder = ResultFolder(
            arguments.out or default_path(setup.name, settings, digest), writes=is_first_host
        )
        execution = Execution(
            settings,
            folder,
            reporter,
            devices,
            arguments.parallel_seeds,
            arguments.checkpoint_seconds,
        )
        _check_fanout(settings)
        if not arguments.no_memory_check:
            held.enter_context(memory.guarded())
        if arguments.backend == "auto":
            setup.kept_backends = _kept_backends(execution, digest)
        setup.check()  # so that a bad graph or split leaves no folder behind
        if too_few and "methods" not in given:
            reporter.say(f"{too_few} It is left out.")
        environment = _environment(setup, devices)
        held.enter_context(folder.locked())
        folder.claim(setup.name, settings, digest, environment)
        if seeds := folder.check_models(setup.dataset):
            reporter.say(f"Running the seeds {seeds} again, since models of theirs are missing.")
        if is_first_host:
            print(_header(setup, environment), end="\n\n", flush=True)
        results = run_seeds(setup, execution)
    if is_first_host:
        print(format_results(settings, results, metric), end="\n\n")
        uneven, summary = uneven_classes(setup.head, setup.labels), (settings, results, metric)
        for warning in filter(
            None, (uneven, *constant_warnings(*summary), *validation_warnings(*summary))
        ):
            Reporter().say(f"Warning: {warning}")
        _save_plots(setup, folder, results)
        print(f"Results, plots and models are in {folder.path}")
        print(deployment_advice(settings, results, metric, folder, arguments.data_dir))
    return settings, results


def _too_few_for_auto(setup: Setup) -> str | None:
    if (count := np.count_nonzero(setup.split(0).validation)) >= FEWEST_ROWS:
        return None
    return f"The method auto needs {FEWEST_ROWS} validation nodes, but there are {count}."


def _with_auto(setup: Setup, digest: str, out: Path | None) -> Settings:
    """`auto` joins the protocol's rows, unless this resumes a run that began without it."""
    settings = setup.settings
    folder = ResultFolder(out or default_path(setup.name, settings, digest))
    if folder.environment_of(settings, digest):
        return settings
    return dataclasses.replace(settings, methods=(*settings.methods, "auto"))


def _choose_devices(arguments: argparse.Namespace) -> Sequence[jax.Device]:
    check_choice("back end", arguments.backend, ops.BACKENDS)
    check_positive("--checkpoint-seconds", arguments.checkpoint_seconds, or_zero=True)
    for name in ("parallel_seeds", "devices"):
        if getattr(arguments, name) is not None:
            check_positive("--" + name.replace("_", "-"), getattr(arguments, name))
    address = arguments.coordinator, arguments.num_processes, arguments.process_id
    if arguments.distributed or address != (None, None, None):
        if arguments.devices is not None:
            raise InputError("Several hosts use all their devices. Leave out --devices.")
        join_hosts(*address)
        if jax.default_backend() == "cpu":
            # On jax 0.12 a collective that was read from the cache never returns.
            jax.config.update("jax_enable_compilation_cache", False)
    devices = jax.devices()
    if (arguments.devices or 0) > len(devices):
        raise InputError(f"--devices is {arguments.devices}, but JAX finds {len(devices)}.")
    return devices[: arguments.devices]


def _check_fanout(settings: Settings) -> None:
    if settings.batching == "neighbor" and len(settings.fanout) != len(settings.hidden) + 1:
        raise InputError(f"--fanout needs a number for each of {len(settings.hidden) + 1} layers.")


def _kept_backends(execution: Execution, digest: str) -> dict[str, str]:
    """A resumed run keeps the back ends that it began with on this device, and so its rounding."""
    if jax.process_count() > 1:  # nothing is timed, and only the first host sees the folder
        return {}
    before = execution.folder.environment_of(execution.settings, digest)
    if before.get("device") != _describe(execution.devices):
        return {}
    prefix = "backend_of_"
    return {key.removeprefix(prefix): name for key, name in before.items() if prefix in key}


def _describe(devices: Sequence[jax.Device]) -> str:
    return f"{len(devices)} x {devices[0].device_kind}"


def _environment(setup: Setup, devices: Sequence[jax.Device]) -> dict[str, str]:
    return {
        "device": _describe(devices),
        "sparse_product": ops.describe_backend(setup.graph.index),
        **{f"backend_of_{part}": name for part, name in setup.backends.items()},
        "jax_filler": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")},
    }


def _header(setup: Setup, environment: dict[str, str]) -> str:
    settings, dataset = setup.settings, setup.dataset
    nodes, features = np.shape(dataset.graph.nodes)
    batching = "the whole graph" if settings.batching == "full" else "sampled batches"
    lines = [
        f"{setup.name}: {nodes:,} nodes, {len(dataset.graph.senders):,} directed edges, "
        f"{features:,} features{dataset.outputs_phrase}.",
        *dataset.notes,
        f"Task: {setup.head.name}{'' if settings.task else ' (inferred; see --task)'}, "
        f"scored by {setup.head.metric.name}.",
        f"{settings.model.upper()} with hidden widths {list(settings.hidden)}, {settings.protocol} "
        f"protocol, trained on {batching} (--batching {settings.batching}).",
        f"Running on {environment['device']}. Sparse product: {environment['sparse_product']}.",
    ]
    if dataset.stand_in:
        lines.append("These features are stand-ins: the accuracy below is not the real dataset's.")
    return "\n".join(map(wrap, lines))


def _save_plots(setup: Setup, folder: ResultFolder, results: Sequence[SeedResult]) -> None:
    from jax_filler.experiment import plots  # slow to import, so the tables come first

    figure = plots.accuracy_figure(setup.name, setup.settings, results, setup.head.metric)
    plots.save_figure(figure, folder.path / "accuracy.png")
    if results[0].terms:
        plots.save_figure(plots.terms_figure(results[0]), folder.path / "terms.png")
