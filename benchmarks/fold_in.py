"""`python -m benchmarks.fold_in --data-dir DIR`: new users and films, split by real time.

A system is trained on the first four fifths of the ratings. `harden` gets its factors and those
ratings with their times, and nothing later. The last fifth is the test period. `--until 0.8` ends
all of that a fifth earlier, which is how to try a change without looking at the test period.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jraph
import numpy as np
import pandas as pd
import scipy.sparse
from implicit.cpu.als import AlternatingLeastSquares
from sklearn.linear_model import RidgeCV

import jax_filler as jf
from benchmarks.pages import update_docs
from jax_filler.cli.console import run_command
from jax_filler.graph.periods import with_times

K, WIDTH, COUNTS = 20, 32, (0, 1, 3, 10)
# A film's age in years is given by class, since a straight line cannot single out new releases.
AGES = (1, 2, 5, 10, 20)
# Scores by the name of the method.
Results = dict[str, list[float]]


class Ratings:
    """A dataset's ratings in the order of time, with each film's genres and age as features."""

    def __init__(self, ratings: Path, films: Path, until: float) -> None:
        table = pd.read_csv(ratings).set_axis(["user", "item", "rating", "time"], axis=1)
        table = table.sample(frac=1, random_state=0).sort_values("time", kind="stable")
        end, fifth = int(until * len(table)), len(table) // 5
        table = table[:end].reset_index(drop=True)
        described = pd.read_csv(films, index_col=0).loc[np.unique(table.item)]
        years = described.title.str.extract(r"\((\d{4})\)\s*$")[0].astype(float).fillna(2000)
        genres = described.genres.fillna("").str.get_dummies("|")
        ages = np.digitize(years.max() - years, AGES)
        self.features = np.c_[genres, np.eye(len(AGES) + 1)[ages]].astype(np.float32)
        for end in ("user", "item"):
            table[end] = np.unique(table[end], return_inverse=True)[1]
        self.shape = table.user.max() + 1, len(described)
        self.all, self.past, self.later = table, table[:-fifth], table[-fifth:]
        self.knows_user, self.knows_item = (self.matrix(self.past).getnnz(k) > 0 for k in (1, 0))

    def matrix(self, table: pd.DataFrame, values: str | None = None) -> scipy.sparse.csr_matrix:
        """Returns `[users, items]`, with a 1 or a column's value for each row of `table`."""
        entries = np.ones(len(table)) if values is None else table[values]
        return scipy.sparse.csr_matrix((entries, (table.user, table.item)), self.shape, "float32")

    def graph(self, table: pd.DataFrame, has_stars: bool) -> jraph.GraphsTuple:
        """Returns all users and films, with these ratings as their edges."""
        nodes = np.pad(self.features, [(self.shape[0], 0), (0, 0)])
        ends = table.user.to_numpy(), table.item.to_numpy() + self.shape[0]
        stars = np.tile(table.rating, 2) if has_stars else None
        sizes = np.array([[len(nodes)], [2 * len(table)]])
        return jraph.GraphsTuple(nodes, stars, np.r_[ends[::-1]], np.r_[ends], None, *sizes)

    def hardened(
        self, users: np.ndarray, items: np.ndarray, seed: int, has_stars: bool = False
    ) -> Callable[[pd.DataFrame], list[np.ndarray]]:
        """Returns a function from some later ratings to the embeddings of all users and films."""
        is_item = np.arange(sum(self.shape)) >= self.shape[0]
        stored = np.r_[users * self.knows_user[:, None], items * self.knows_item[:, None]]
        model, params = jf.adapters.from_outputs(stored, task="link")
        past = with_times(self.graph(self.past, has_stars), None, np.tile(self.past.time, 2))
        past, whole = (
            jf.prepare(graph, weights=has_stars, is_item=is_item)
            for graph in (past, self.graph(self.all, has_stars))
        )
        params, report = jf.harden(model, params, past, key=jax.random.key(seed))
        print(report, end="\n\n", file=sys.stderr)

        def embeddings(shown: pd.DataFrame) -> list[np.ndarray]:
            unseen = self.later.drop(shown.index)
            graph = whole.without_links(np.c_[unseen.user, unseen.item + self.shape[0]])
            return np.split(np.asarray(model.apply(params, graph)), [self.shape[0]])

        return embeddings

    def of_new_users(self) -> pd.DataFrame:
        """Returns the ratings of known films by new users who have 20 ratings or more."""
        later = self.later[~self.knows_user[self.later.user]]
        later = later[later.groupby("user").item.transform("size") >= 20]
        return later.assign(place=later.groupby("user").cumcount())[self.knows_item[later.item]]


def implicit_als(data: Ratings, seed: int) -> AlternatingLeastSquares:
    """Trains on each past rating as a click."""
    system = AlternatingLeastSquares(WIDTH, 30.0, 4.0, random_state=seed, num_threads=1)
    system.fit(data.matrix(data.past), show_progress=False)
    return system


def by_least_squares(stars: scipy.sparse.csr_matrix, others: np.ndarray) -> np.ndarray:
    """Takes half a step of explicit ALS, which is also that system's fold-in."""
    found = np.zeros((stars.shape[0], others.shape[1]))
    for row in np.flatnonzero(stars.getnnz(1)):
        entries = slice(*stars.indptr[row : row + 2])
        near = others[stars.indices[entries]]
        gram = near.T @ near + 0.1 * len(near) * np.eye(near.shape[1])
        found[row] = np.linalg.solve(gram, near.T @ stars.data[entries])
    return found


def ndcg(scores: np.ndarray, wanted: np.ndarray, closed: np.ndarray) -> float:
    """Returns the mean NDCG over the users who want something. All three are `[users, items]`."""
    rows = wanted.any(axis=1)
    scores, wanted = np.where(closed, np.inf, -scores)[rows], wanted[rows]
    best = np.argpartition(scores, K, axis=1)[:, :K]
    best = np.take_along_axis(best, np.take_along_axis(scores, best, 1).argsort(axis=1), 1)
    discounts = 1 / np.log2(np.arange(K) + 2)
    ideal = discounts.cumsum()[np.minimum(wanted.sum(axis=1), K) - 1]
    return float((np.take_along_axis(wanted, best, 1) @ discounts / ideal).mean())


def new_users(data: Ratings, seed: int) -> Results:
    """New users show their first ratings, and are scored on those after the tenth."""
    system, later = implicit_als(data, seed), data.of_new_users()
    users, items = np.unique(later.user), system.item_factors
    ours, results = data.hardened(system.user_factors, items, seed), Results()
    first, wanted = (
        data.matrix(later[rows])[users].toarray() > 0
        for rows in (later.place < 10, later.place >= 10)
    )
    for count in COUNTS:
        clicks = data.matrix(shown := later[later.place < count])[users]
        for name, scores in {
            "Popularity": data.matrix(data.past).getnnz(0),
            "The mean of the films": clicks @ items @ items.T,
            "`implicit`'s fold-in": system.recalculate_user(users, clicks) @ items.T,
            "`harden`": ours(shown)[0][users] @ items.T,
        }.items():
            results.setdefault(name, []).append(ndcg(scores, wanted, first | ~data.knows_item))
    return results


def new_films(data: Ratings, seed: int) -> Results:
    """New films show nothing, or the first half of the test period. Known users want the rest."""
    system, later = implicit_als(data, seed), data.later[data.knows_user[data.later.user]]
    users, items, known = system.user_factors, system.item_factors, data.knows_item
    ours, results, new = data.hardened(users, items, seed), Results(), np.flatnonzero(~known)
    ridge = RidgeCV(np.logspace(-2, 3, 6)).fit(data.features[known], items[known])
    for shown in (later[:0], later[later.time < data.later.time.median()]):
        rest, seen = later.drop(shown.index), data.matrix(pd.concat([data.past, shown]))
        asking, clicks = np.unique(rest.user), data.matrix(shown).T.tocsr()[new]
        wanted, closed = (m[asking].astype(bool).toarray() for m in (data.matrix(rest), seen))
        noise = np.random.default_rng(seed).random(len(items), np.float32)
        for name, vectors in {
            "Popularity": None,
            "A ridge on the features": ridge.predict(data.features[new]),
            "`implicit`'s fold-in": system.recalculate_item(new, clicks),
            "`harden`": ours(shown)[1][new],
        }.items():
            if vectors is None:
                scores = np.broadcast_to(np.float32(seen.getnnz(0)) + noise, wanted.shape)
            else:
                (films := items.copy())[new] = vectors
                scores = users[asking] @ films.T
            among = [new, slice(None)] if len(shown) else [new]
            found = (ndcg(scores[:, k], wanted[:, k], closed[:, k]) for k in among)
            results.setdefault(name, []).extend(found)
    return results


def new_stars(data: Ratings, seed: int) -> Results:
    """New users show their first ratings, and those after the tenth are predicted."""
    past, later, results = data.matrix(data.past, "rating"), data.of_new_users(), Results()
    items = abs(np.random.default_rng(seed).normal(0, WIDTH**-0.5, (data.shape[1], WIDTH)))
    for _ in range(8):
        users = by_least_squares(past, items)
        items = by_least_squares(past.T.tocsr(), users)
    ours, wanted = data.hardened(users, items, seed, has_stars=True), later[later.place >= 10]
    for count in COUNTS[1:]:
        shown = later[later.place < count]
        for name, vectors in {
            "The mean user": np.broadcast_to(users[data.knows_user].mean(axis=0), users.shape),
            "The system's fold-in": by_least_squares(data.matrix(shown, "rating"), items),
            "`harden`": ours(shown)[0],
        }.items():
            errors = (vectors[wanted.user] * items[wanted.item]).sum(axis=1) - wanted.rating
            results.setdefault(name, []).append(float((errors**2).mean()) ** 0.5)
    return results


MOVIELENS = "ml_latest_small/ratings.csv", "ml_latest_small/movies.csv"
TWEETINGS = "movietweetings/ratings.csv", "movietweetings/items.csv"
TABLES = {
    "new-users": (new_users, MOVIELENS, "NDCG@20 with so many ratings | 0 | 1 | 3 | 10"),
    "new-films": (
        new_films,
        TWEETINGS,
        "NDCG@20 | No rating, among the new | First ratings, among the new | Among all films",
    ),
    "new-stars": (new_stars, MOVIELENS, "RMSE with so many ratings | 1 | 3 | 10"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fold_in", description=__doc__)
    add = parser.add_argument
    add("--data-dir", type=Path, required=True, metavar="DIR")
    add("--until", type=float, default=1.0, help="the share of the ratings that is used at all")
    add("--seeds", type=int, default=1)
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    add("--update-docs", action="store_true", help="also write the tables into docs/")
    arguments = parser.parse_args()
    for name in arguments.tables:
        measure, files, header = TABLES[name]
        data = Ratings(*(arguments.data_dir / file for file in files), arguments.until)
        results = [measure(data, seed) for seed in range(arguments.seeds)]
        lines = [f"| {header} |", "|---" + "|--:" * header.count("|") + "|"]
        for method in results[0]:
            means = np.mean([found[method] for found in results], axis=0)
            lines.append(f"| {method} | {' | '.join(f'{mean:.3f}' for mean in means)} |")
        print(table := "\n".join(lines), end="\n\n")
        if arguments.update_docs:
            update_docs({name: table})


if __name__ == "__main__":
    sys.exit(run_command(main))
