"""Small graphs, and the models of `benchmarks.pyg_zoo` trained and hardened on them."""

import functools

import numpy as np
import torch
import torch_geometric.transforms as transforms
from torch.nn import functional
from torch_geometric import seed_everything
from torch_geometric.data import Data, HeteroData

from benchmarks import pyg_zoo as zoo
from jax_filler import pytorch
from jax_filler.support.pyg_modules import call_by_signature as call

torch.set_num_threads(1)
COUNT = 200
RATES = ("paper", "has", "tag")


@functools.cache
def data(sparse=False, count=COUNT):
    rng, nodes = np.random.default_rng(0), np.arange(count)
    labels = nodes % 3
    ends = np.nonzero(np.tril(rng.random((count, count)) < 0.08 * (labels[:, None] == labels), -1))
    edges = torch.tensor(np.c_[ends, ends[::-1]])
    x = rng.normal(size=(count, 6)) + 1.5 * np.eye(3, 6)[labels]
    x = x * (rng.random(x.shape) < 0.15) * [1, 1, 1, 1, 1, 100] if sparse else x
    return Data(
        x=torch.tensor(x).float(),
        edge_index=edges,
        edge_attr=torch.tensor(rng.random((edges.shape[1], 2))).float(),
        y=torch.tensor(labels),
        train_mask=torch.tensor(nodes < 60),
        val_mask=torch.tensor(nodes >= 60),
    )


@functools.cache
def typed(count=COUNT):
    """Papers that cite and have tags. Both types have features and one of three classes."""
    given, papers, tags = HeteroData(), data(count=count), torch.arange(count * 3 // 4 // 3 * 3)
    generator = torch.Generator().manual_seed(0)
    given["tag"].x = torch.randn(len(tags), 4, generator=generator) + torch.eye(3, 4)[tags % 3]
    given["tag"].update({"y": tags % 3, "train_mask": tags < 60, "val_mask": tags >= 60})
    given["paper"].update({key: papers[key] for key in ("x", "y", "train_mask", "val_mask")})
    tagged = torch.arange(count).repeat(4)
    drawn = 3 * torch.randint(len(tags) // 3, tagged.shape, generator=generator) + tagged % 3
    given[RATES].edge_index = torch.stack([tagged, drawn]).unique(dim=1)
    given["tag", "on", "paper"].edge_index = given[RATES].edge_index.flip(0)
    given["paper", "cites", "paper"].edge_index = papers.edge_index
    return given.contiguous()  # as pyg-lib needs it


@functools.cache
def link_split(**options):
    """The training and the validation data."""
    seed_everything(0)
    split = transforms.RandomLinkSplit(0.2, 0, is_undirected=True, **options)
    return split(Data(data().x, data().edge_index))[:2]


@functools.cache
def typed_link_split():
    seed_everything(0)
    split = transforms.RandomLinkSplit(
        0.2, 0, edge_types=RATES, rev_edge_types=("tag", "on", "paper")
    )
    return split(typed())[:2]


def thinned(given, every=5):
    if isinstance(given, Data):
        return given.edge_subgraph(torch.arange(given.num_edges) % every == 0).contiguous()
    counts = {key: given[key].num_edges for key in given.edge_types}
    return given.edge_subgraph({key: torch.arange(n) % every == 0 for key, n in counts.items()})


def training_data(name):
    if name in zoo.LINK_ZOO:
        return link_split()[1]
    return (
        data() if name in zoo.ZOO else typed() if name in zoo.TYPED_ZOO else typed_link_split()[1]
    )


def untrained(name):
    if name in zoo.ZOO:
        return zoo.ZOO[name](6, 3)
    if name in zoo.LINK_ZOO:
        return zoo.LINK_ZOO[name](6)
    if name in zoo.TYPED_ZOO:
        return zoo.TYPED_ZOO[name](typed().metadata(), 3)
    return zoo.Recommender(typed().metadata(), RATES[::2])


@functools.cache
def trained(name):
    torch.manual_seed(0)
    module = untrained(name)
    if name in zoo.ZOO:
        return zoo.train(module, data(), call, 10)

    def typed_loss():
        outputs = call(module, typed())
        return sum(functional.cross_entropy(outputs[t], y) for t, y in typed().y_dict.items())

    def link_loss():
        given = link_split()[0] if name in zoo.LINK_ZOO else typed_link_split()[0]
        scores = call(module, given)
        labels = (given if name in zoo.LINK_ZOO else given[RATES]).edge_label
        return functional.binary_cross_entropy(
            scores if "GAE" in name else scores.sigmoid(), labels
        )

    return zoo.optimise(module, typed_loss if name in zoo.TYPED_ZOO else link_loss, 30)


@functools.cache
def hardened(name):
    """With each correction that applies, whatever validation nodes would say of it."""
    module, given = trained(name), training_data(name)
    if isinstance(given, Data) and name != "shared layer":
        module, _ = pytorch.fit_filler(module, given, local=True)
    return pytorch.fit_backfill(module, given)[0]


@functools.cache
def blended(name):
    """With FILLER where it applies, and with `harden`'s blend."""
    module, _ = pytorch.harden(
        hardened(name), training_data(name), expect="removal", max_loss_points=1e3
    )
    assert any("blend" in key and "kernel" in key for key in module.state_dict())
    return module


def for_task(task, width):
    """An untrained model, and sparse features with labels that leave no doubt of the task."""
    torch.manual_seed(0)
    given, y = data(sparse=True).clone(), data().y
    labels = {"binary": y == 0, "multilabel": torch.stack([y > 0, y < 2], 1), "regression": y / 3}
    given.y = labels[task].long() if task == "binary" else labels[task].float()
    return zoo.ZOO["SAGEConv"](6, width), given


ALL = [*zoo.ZOO, *zoo.TYPED_ZOO, *zoo.LINK_ZOO, "recommender"]
