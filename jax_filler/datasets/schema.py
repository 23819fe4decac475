"""The schema: one record of all that is decided when data is read from tables or files.

Reading has three steps. The tables are opened, the schema's undecided fields are inferred from
them, and the schema is applied. The options of `from_tables` and the commands' flags are the
schema's fields, so a caller's options are simply a schema that is not yet complete. `features` is
None until tables have been read for the first time. A complete schema gives each cell the same
feature, in whatever table or batch it comes.

A *space* is a set of ids that has its own table. The word *kind* has two uses here: `Column.kind`
is the type of a column's cells, whereas `KINDS` and `Kinds` are about the two kinds of node, users
and items. A *gap* is a missing cell.

This module holds plain data and does not import pandas, so that loading a model stays quick.
"""

import base64
import dataclasses
import functools
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from jax_filler.datasets.names import as_names, loose
from jax_filler.datasets.wording import counted, listed
from jax_filler.errors import check_choice
from jax_filler.heads import HEADS

COLUMN_KINDS = ("number", "flag", "date", "category", "tags", "text", "constant")
# The spaces of ids: either one for all nodes, or one for the users and one for the items.
NODE, KINDS = "node", ("user", "item")
MISSING_WORDS = (
    *("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?"),
    *("unknown", "unlabelled", "unlabeled"),
)
# The options that decide the `Column.kind` of the columns that they name, each with that kind.
FORCED_KINDS = {"categories": "category", "tags": "tags", "text": "text"}


@dataclass(frozen=True)
class Column:
    """How one column of a node table becomes features.

    Attributes:
        name: the column's header. The numbers in a column `x` of lists are `x[0]`, `x[1]`, ...
        kind: `"number"`, `"flag"` (a number that may be written as yes or no), `"date"` (days since
            1970), `"category"`, `"tags"` or `"text"`. A `"constant"` is in no table, and gives 1.
        fill: the value that stands in for a missing number or date. None refuses missing ones.
        flags_gaps: whether a last feature is 1 where the value is missing.
        mean: what is subtracted from a number or a date.
        std: what it is then divided by.
        decimal_mark: `"."` or `","`, if the cells showed which.
        unit: the currency or percent sign that every cell had, or `""`. None if it is not known.
        day_first: whether `01/02/2024` is in February, if the cells showed it.
        categories: the categories or the tags that have a feature each.
        pools: whether all other categories share one more feature. If not, a row with another
            category has zeros in all of the column's features.
        separator: what stands between the tags in a cell.
        words: the words of a text that have a feature each.
        idf: the weight of each word, its inverse document frequency.
        unfit_share: the share of the training rows that had no known category, tag or word.
            `Predictor.drift` compares later rows with it. None if it is not known.
        space: whose table has the column: `"node"`, `"user"` or `"item"`.
    """

    name: str
    kind: str = "number"
    fill: float | None = None
    flags_gaps: bool = False
    mean: float = 0.0
    std: float = 1.0
    decimal_mark: str | None = None
    unit: str | None = None
    day_first: bool | None = None
    categories: tuple[str, ...] = ()
    pools: bool = False
    separator: str = "|"
    words: tuple[str, ...] = field(default=(), repr=False)
    idf: tuple[float, ...] = field(default=(), repr=False)
    unfit_share: float | None = 0.0
    space: str = NODE

    def __post_init__(self) -> None:
        check_choice("kind of column", self.kind, COLUMN_KINDS)
        for name in ("categories", "words", "idf"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def is_scaled(self) -> bool:
        return (self.mean, self.std) != (0, 1)

    @property
    def is_plain(self) -> bool:
        """Whether the column gives one feature, which is the number in the cell."""
        return self.kind in ("number", "flag") and not (self.flags_gaps or self.is_scaled)

    @property
    def has_value(self) -> bool:
        """Whether its first feature is a value, and does not stand for a category or a word."""
        return self.kind not in FORCED_KINDS.values()

    @property
    def width(self) -> int:
        """The number of features that the column gives."""
        named = len(self.categories) + len(self.words)
        return self.has_value + named + self.pools + self.flags_gaps

    @property
    def full_name(self) -> str:
        """The name with the space before it, as in `item.price`, where there are two spaces."""
        is_alone = self.space == NODE or self.kind == "constant"
        return self.name if is_alone else f"{self.space}.{self.name}"

    @property
    def feature_names(self) -> list[str]:
        name = self.full_name
        return [
            *[name] * self.has_value,
            *(f"{name}={category}" for category in self.categories),
            *(f"{name}: {word}" for word in self.words),
            *[f"{name} (other)"] * self.pools,
            *[f"{name} (missing)"] * self.flags_gaps,
        ]

    @property
    def description(self) -> str:
        """A phrase that says how the column is read, such as `numbers, scaled`."""
        if self.kind == "category":
            how = f"{len(self.categories)} one-hot categories"
            how += ", the rare ones pooled" * self.pools
        elif self.kind == "tags":
            how = f"{counted(len(self.categories), 'tag')} with {self.separator!r} between them"
        elif self.kind == "text":
            how = f"text, by the TF-IDF of {counted(len(self.words), 'word')}"
        else:
            how = f"{self.kind}s, {'scaled' if self.is_scaled else 'unchanged'}"
        return how + ", with gaps filled and flagged" * self.flags_gaps


@dataclass(frozen=True)
class Kinds:
    """What tells users from items when they share one table.

    Attributes:
        told_by: what shows a node's kind: the `"values"` of a column, its `"gaps"` (whether the
            cell is empty), the `"prefixes"` of the ids, or only the directions of the `"edges"`,
            which then lead from users to items.
        column: that column's header.
        users: the values or the prefixes that mark a user, or with `"gaps"`, `"filled"` or
            `"empty"`.
        items: the same for an item.
    """

    told_by: str
    column: str | None = None
    users: tuple[str, ...] = ()
    items: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("users", "items"):
            object.__setattr__(self, name, tuple(getattr(self, name)))


def _option(flag: str, text: str, default: object = None) -> Any:
    """Declares a field of `Schema` that the commands offer as `--flag`, with this help text."""
    return field(default=default, metadata={"flag": f"--{flag}", "help": text})


@dataclass(frozen=True, repr=False)
class Schema:
    """All that was decided in reading a user's tables, which is `dataset.columns`.

    It goes with the dataset's graph into the params that `train` and `harden` return, and from
    there into a saved model and a `Predictor`. Print it to see how each column was read. Pass it as
    `from_tables(columns=...)` to read other tables in the same way.

    The attributes up to `task` are also the options of `from_tables` and `load`. One that is None
    is inferred. Where several names are wanted, one name will do.

    Attributes:
        id: the column of the nodes' ids.
        user_column: the column of the users' ids, in their table, in the edges, or in both.
        item_column: the column of the items' ids.
        source: the edges' column with the node at which an edge starts, or with the user.
        target: the edges' column with the node at which it ends, or with the item.
        weight_column: the edges' column, or an `.npz` file's array, with the weights. They become
            `graph.edges`, for `prepare(graph, weights=True)`.
        directed: whether edges keep their directions, from source to target.
        drop_unknown_edges: whether edges to ids that no node has are dropped, and not refused.
        two_kinds: whether edges join users with items. For links within one table of nodes it is
            inferred. With a table of edges alone, True takes both kinds from that.
        label: the column to predict, or several.
        ignore: columns to leave out, of the nodes or else of the edges.
        categories: columns to read as categories whatever they hold, such as postcodes.
        tags: the columns whose cells list several categories, such as `Action|Comedy`.
        text: the columns to read as weighted words.
        missing: the words or numbers that mean that a value is missing, in any letter case. By
            default they are `NA`, `NULL`, `unknown` and the like. An empty cell always does.
        unlabelled: the words or numbers that take the place of `missing` in the labels.
        decimal_mark: `"."` or `","`, for all columns. By default each has the one that it shows.
        day_first: whether `01/02/2024` is in February, for all columns.
        scale: whether numbers are scaled even if all features are numbers without gaps, provided
            that their sizes are far apart.
        time: the column of dates or numbers that tells when each node arrived. The earliest nodes
            then train, the next validate and the latest test, and only the training period decides
            how the features are made.
        time_cuts: the times at which validation and testing begin. By default they leave about 60,
            20 and 20% of the labelled nodes.
        edge_time: the edges' column that tells when each edge came.
        task: what is to be predicted. `"link"` needs no labels.
        classes: the names of the model's outputs: the classes, or the labels of several columns.
        spaces: the spaces of ids, `("node",)` or `("user", "item")`. An id in one space has nothing
            to do with the same id in another.
        kinds: what tells users from items, if they share one table.
        features: a `Column` for each column that gives features, in the features' order.
        left_out: the full name of each column that gives none, with the reason.

    Example:
        >>> import pandas as pd
        >>> nodes = pd.DataFrame({"id": range(4), "zip": [10115, 80331] * 2})
        >>> edges = pd.DataFrame({"from": [0, 2], "to": [1, 3]})
        >>> schema = jf.datasets.from_tables(nodes, edges, task="link").columns
        >>> schema.source, schema.features[0].description
        ('from', 'numbers, scaled')
        >>> again = jf.datasets.from_tables(nodes, edges, columns=schema.changed(categories="zip"))
        >>> again.feature_names
        ('zip=10115', 'zip=80331')
    """

    id: str | None = _option("id-column", "the column of the nodes' ids")
    user_column: str | None = _option("user-column", "the column of the users' ids")
    item_column: str | None = _option("item-column", "the column of the items' ids")
    source: str | None = _option("source-column", "the column of the node at which an edge starts")
    target: str | None = _option("target-column", "the column of the node at which an edge ends")
    weight_column: str | None = _option("weight-column", "the column or array of edge weights")
    directed: bool = _option("directed", "keep the edges' directions", False)
    drop_unknown_edges: bool = _option(
        "drop-unknown-edges", "drop edges to ids that no node has", False
    )
    two_kinds: bool | None = _option(
        "two-kinds", "edges only join users with items; by default as the edges show"
    )
    label: tuple[str, ...] = _option("label-column", "the column to predict, or several", ())
    ignore: tuple[str, ...] = _option("ignore-columns", "columns to leave out", ())
    categories: tuple[str, ...] = _option(
        "category-columns", "columns to read as categories, even if they hold numbers", ()
    )
    tags: tuple[str, ...] | None = _option(
        "tag-columns", "the columns that list several categories; by default those like A|B"
    )
    text: tuple[str, ...] | None = _option(
        "text-columns", "the columns to read as words; by default those that look like prose"
    )
    missing: tuple[str, ...] | None = _option(
        "missing", "the cells that mean a missing value, in place of NA, NULL, unknown and the like"
    )
    unlabelled: tuple[str, ...] | None = _option(
        "unlabelled", "the labels that mean none, in place of those of --missing"
    )
    decimal_mark: str | None = _option("decimal-mark", "'.' or ',', if the numbers leave doubt")
    day_first: bool | None = _option("day-first", "01/02/2024 is in February, if dates leave doubt")
    scale: bool = _option("scale", "scale columns of numbers whose sizes are far apart", True)
    time: str | None = _option(
        "time-column", "the column or array of times by which to train on old nodes and test on new"
    )
    time_cuts: tuple[str, ...] = _option(
        "time-cuts", "the two times at which validation and testing begin", ()
    )
    edge_time: str | None = _option(
        "edge-time-column", "the column or array that tells when each edge came"
    )
    task: str | None = None
    classes: tuple[str, ...] | None = None
    spaces: tuple[str, ...] = ()
    kinds: Kinds | None = None
    features: tuple[Column, ...] | None = None
    left_out: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("task", self.task, HEADS)
        if self.decimal_mark is not None:
            check_choice("decimal mark", self.decimal_mark, (".", ","))
        for each in dataclasses.fields(self):
            value = getattr(self, each.name)
            if value is not None and each.type in (tuple[str, ...], tuple[str, ...] | None):
                object.__setattr__(self, each.name, as_names(value))
        object.__setattr__(self, "left_out", tuple(map(tuple, self.left_out)))
        if self.features is not None:
            object.__setattr__(self, "features", tuple(self.features))

    @classmethod
    def of_numbers(cls, names: Iterable[str]) -> Self:
        """Returns the schema that takes the columns of these names as they are."""
        return cls(spaces=(NODE,), features=tuple(Column(name) for name in names))

    def changed(self, **options: object) -> Self:
        """Returns a copy with these attributes. What depended on them will be inferred again.

        A column that is newly named in `ignore` or `label` gives no features any more. One that is
        named in `categories`, `tags` or `text` is fitted anew on the next table, unless it was read
        so already. The other columns keep their statistics. Options that are None change nothing.
        """
        for name in options:
            check_choice("option", name, [each.name for each in dataclasses.fields(self)])
        given: dict[str, Any] = {k: value for k, value in options.items() if value is not None}
        schema = dataclasses.replace(self, **given)
        of_labels = ("label", "unlabelled", "missing", "task")
        if any(getattr(schema, name) != getattr(self, name) for name in of_labels):
            task = given.get("task") if schema.label != self.label else schema.task
            schema = dataclasses.replace(schema, task=task, classes=given.get("classes"))
        if self.features is None or "features" in given:
            return schema
        wanted = {
            loose(name): FORCED_KINDS.get(option)
            for option in ("ignore", "label", *FORCED_KINDS)
            if option in given
            for name in getattr(schema, option)
        }
        kept = tuple(
            column
            for column in self.features
            if wanted.get(loose(column.name.partition("[")[0]), column.kind) == column.kind
        )
        return dataclasses.replace(schema, features=kept)

    @property
    def missing_words(self) -> tuple[str, ...]:
        """The words that mean a missing value, in lower case."""
        return MISSING_WORDS if self.missing is None else tuple(map(str.lower, self.missing))

    @property
    def unlabelled_words(self) -> tuple[str, ...]:
        """The words that mean no label, in lower case."""
        words = self.missing_words if self.unlabelled is None else self.unlabelled
        return tuple(word.lower() for word in words if word)

    @property
    def has_two_tables(self) -> bool:
        """Whether users and items have separate spaces of ids."""
        return self.spaces == KINDS

    def id_column(self, space: str) -> str | None:
        """Returns the header of the ids in a space's table.

        In a complete schema, None means that the space has no table.
        """
        return self.id if space == NODE else getattr(self, f"{space}_column")

    def columns_of(self, space: str) -> tuple[Column, ...]:
        """Returns the feature columns in the table of one space."""
        return tuple(column for column in self.features or () if column.space == space)

    def left_out_of(self, space: str) -> dict[str, str]:
        """Returns the reason for each header that gives no features, in the table of one space."""
        prefix = "" if space == NODE else f"{space}."
        return {n.removeprefix(prefix): why for n, why in self.left_out if n.startswith(prefix)}

    @functools.cached_property
    def feature_names(self) -> tuple[str, ...]:
        """A name for each feature."""
        return tuple(name for column in self.features or () for name in column.feature_names)

    @property
    def width(self) -> int:
        """The number of features."""
        return sum(column.width for column in self.features or ())

    @property
    def is_plain(self) -> bool:
        """Whether the features are the table's numbers, unchanged."""
        return all(column.is_plain for column in self.features or ())

    def as_dict(self) -> dict[str, object]:
        """Returns the attributes that differ from their defaults, as values that JSON can hold."""
        plain = _changed_fields(self)
        if self.features is not None:
            plain["features"] = list(map(_changed_fields, self.features))
        return plain | ({"kinds": _changed_fields(self.kinds)} if self.kinds else {})

    @classmethod
    def from_dict(cls, plain: Mapping[str, object]) -> Self:
        """Rebuilds the schema that `as_dict` described."""
        fields: dict[str, Any] = dict(plain)
        if "features" in fields:
            fields["features"] = tuple(Column(**column) for column in fields["features"])
        if "kinds" in fields:
            fields["kinds"] = Kinds(**fields["kinds"])
        return cls(**fields)

    def __repr__(self) -> str:
        return f"Schema({counted(len(self.features or ()), 'column')}, {self.width:,} features)"

    def __str__(self) -> str:
        lines = [
            f"{name}: {listed(value, 30) or 'none' if isinstance(value, tuple) else repr(value)}"
            for name, value in _changed_fields(self).items()
            if name not in ("features", "left_out")
        ]
        if self.missing is None:
            lines.append(f"missing: {listed(MISSING_WORDS, 30)}")
        groups = defaultdict(list)
        for column in self.features or ():
            groups[column.description].append(column.full_name)
        for name, why in self.left_out:
            groups[f"left out as {why}"].append(name)
        lines += [f"{how}: {listed(names, 30)}" for how, names in groups.items()]
        return "\n  ".join([repr(self), *lines])


# The fields that the commands offer as flags.
OPTIONS = tuple(each for each in dataclasses.fields(Schema) if each.metadata)


def as_token(schema: Schema) -> str:
    """Packs a schema into the short, hashable text in which graphs and params carry it."""
    return base64.urlsafe_b64encode(zlib.compress(json.dumps(schema.as_dict()).encode())).decode()


def from_token(token: str | None) -> Schema | None:
    """Unpacks what `as_token` gave."""
    if token is None:
        return None
    return Schema.from_dict(json.loads(zlib.decompress(base64.urlsafe_b64decode(token))))


def _changed_fields(record: Schema | Column | Kinds) -> dict[str, Any]:
    values = ((each, getattr(record, each.name)) for each in dataclasses.fields(record))
    return {each.name: value for each, value in values if value != each.default}
