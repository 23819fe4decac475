"""What a model's params hold beside its weights, and how each part is laid out in the pytree.

Start reading at `layout`. `settings` protects numbers that must not be trained from weight decay.
`staleness` tells whether a repair, a term fitted on top of a trained model, still belongs to the
weights beside it. `paths` names the leaves of a pytree for files.
"""

from jax_filler.params.layout import (
    Arrays,
    Correction,
    Params,
    StoredTable,
    base_weights,
    check_only_weights,
    corrections_in,
    corrections_of,
    kinds_in,
    profile_of,
    recorded_task,
    schema_of,
    sketch_of,
    units_of,
    with_arrays,
    with_schema,
    without_kinds,
    without_profile,
    without_repairs,
)
from jax_filler.params.settings import as_arrays, with_settings

__all__ = [
    "Arrays",
    "Correction",
    "Params",
    "StoredTable",
    "as_arrays",
    "base_weights",
    "check_only_weights",
    "corrections_in",
    "corrections_of",
    "kinds_in",
    "profile_of",
    "recorded_task",
    "schema_of",
    "sketch_of",
    "units_of",
    "with_arrays",
    "with_schema",
    "with_settings",
    "without_kinds",
    "without_profile",
    "without_repairs",
]
