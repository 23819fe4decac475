"""Compares a command with what its result folder holds, and works out what is left to run.

The unit of work is one row of one seed. So the same steps start an experiment, resume one that was
cut off, add a row to a finished one, and replace a row whose code was edited.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.machine import Machine
from jax_filler.cli.experiment.results import SeedResult
from jax_filler.cli.experiment.rows import known_rows, settings_read_by
from jax_filler.cli.experiment.settings import METHOD_FIELDS
from jax_filler.cli.experiment.setup import Setup
from jax_filler.errors import check_choice


class Backlog(NamedTuple):
    """The work that a run finds done, and the work that it has to do.

    Attributes:
        rows: the rows of the tables, in order: the folder's, and then those that the command adds.
        results: the scores that still hold, by seed. Only the host that writes has them.
        missing: for each seed, the rows to fit and score. They are the same on all hosts.
        notes: sentences that tell the user what is kept, and what is run again and why.
    """

    rows: tuple[str, ...]
    results: dict[int, SeedResult]
    missing: list[list[str]]
    notes: list[str]


def take_stock(
    folder: ResultFolder, setup: Setup, machine: Machine, rerun: Collection[str]
) -> Backlog:
    """Deletes the folder's outdated scores, and returns what is left to run.

    A row's scores are outdated if its code has changed, or if the row is named in `rerun`. With the
    base model, all rows of its seed are. A row whose method is not registered in this process is
    left as it is.

    Raises:
        InputError: if the scores that would remain are for other data or settings. Nothing is
            deleted then.
    """
    settings, stored, known = setup.settings, folder.finished(), known_rows()
    held = [row for result in stored.values() for row in result.test]
    rows = tuple(dict.fromkeys(["base", *held, *settings.methods]))
    for row in rerun if folder.writes else ():
        check_choice("row for --rerun:", row, [row for row in rows if row in known])
    edited = {seed: result.edited_rows(setup.code) for seed, result in stored.items()}
    results = {}
    for seed, result in stored.items():
        if "base" not in (outdated := {*edited[seed], *rerun}):
            results[seed] = result.only([row for row in result.test if row not in outdated])

    if folder.has_work:
        free = _free_settings(results)
        folder.check_same_experiment(setup.loaded, settings, free)
        folder.check_names(setup.dataset)
        folder.keep_only(results, restart=bool(rerun))
        folder.record_settings({name: getattr(settings, name) for name in sorted(free)})
    folder.write_table(setup.name, settings, results, setup.head.metric.name)

    def is_scored(seed: int, row: str) -> bool:
        return seed in results and row in results[seed].test

    seeds, notes = range(settings.seeds), []
    lost = {
        (seed, row)
        for seed in results
        for row in results[seed].test
        if row in known and not folder.model_path(seed, row).exists()
    }
    needed = np.array(
        [[r in rows and (not is_scored(s, r) or (s, r) in lost) for r in known] for s in seeds]
    )
    if jax.process_count() > 1:  # Only the first host could read a base model from the folder.
        needed[:, known.index("base")] = needed.any(axis=1)
    needed = machine.as_first_host(needed)

    if stored:
        notes.append(f"Resuming: {np.sum(~needed.any(axis=1))} of {len(seeds)} seeds are finished.")
    for row in (row for row in rows if any(row in names for names in edited.values())):
        notes.append(
            f"The code of --model {settings.model} has changed, so all rows run again."
            if row == "base"
            else f"The code of {row} has changed, so that row runs again."
        )
    if lost:
        again = sorted({seed for seed, _ in lost})
        notes.append(f"Running the seeds {again} again, since models of theirs are missing.")
    missing = [[known[position] for position in np.flatnonzero(flags)] for flags in needed]
    return Backlog(rows, results, missing, notes)


def _free_settings(results: Mapping[int, SeedResult]) -> frozenset[str]:
    """Returns the settings that may change, because none of these scores depends on them."""
    rows = {row for result in results.values() for row in result.test}
    if not rows <= set(known_rows()):
        return frozenset()  # Nothing tells which settings a method reads that is not registered.
    return METHOD_FIELDS.difference(*map(settings_read_by, rows))
