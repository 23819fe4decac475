"""Lists the benchmark datasets: their files, where those are published, and what reads them."""

from collections.abc import Callable
from dataclasses import dataclass

from jax_filler.datasets import npz
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.benchmarks import planetoid, published

_PLANETOID = "https://github.com/kimiyoung/planetoid/raw/master/data/"
_GNN_BENCHMARK = "https://github.com/shchur/gnn-benchmark/raw/master/data/npz/"
_YANDEX = "https://github.com/yandex-research/heterophilous-graphs/raw/main/data/"
_WIKICS = "https://github.com/pmernyei/wiki-cs-dataset/raw/master/dataset/"
_DGL = "https://data.dgl.ai/dataset/"
_OGB = "https://snap.stanford.edu/ogb/data/nodeproppred/"


@dataclass(frozen=True)
class FileSet:
    """The paths of a benchmark's files in one folder, and the reader that takes them in order."""

    files: tuple[str, ...]
    read: Callable[..., RawGraph]


@dataclass(frozen=True)
class Benchmark:
    """Where one benchmark comes from, and how it may lie on disk.

    Attributes:
        num_nodes: The published count, which tells apart benchmarks that share file names.
        base_url: The address under which the published files lie.
        layouts: The sets of files that it can be read from: first the published one, and then the
            ones that other libraries leave behind.
        archive: The zip file that holds the published files, if they come as one.
        folder_names: What libraries call its folder, other than the dataset's own name.
    """

    num_nodes: int
    base_url: str
    layouts: tuple[FileSet, ...]
    archive: str | None = None
    folder_names: tuple[str, ...] = ()


def _planetoid(num_nodes: int, *stems: str) -> Benchmark:
    layouts = tuple(
        FileSet(tuple(f"ind.{stem}.{part}" for part in planetoid.PARTS), planetoid.read)
        for stem in stems
    )
    return Benchmark(num_nodes, _PLANETOID, layouts, folder_names=stems)


def _gnn_benchmark(num_nodes: int, file_stem: str, in_dgl: str) -> Benchmark:
    layouts = tuple(FileSet((f"{stem}.npz",), npz.read) for stem in (file_stem, in_dgl))
    return Benchmark(num_nodes, _GNN_BENCHMARK, layouts, folder_names=(in_dgl,))


def _yandex(num_nodes: int, stem: str, *others: FileSet) -> Benchmark:
    layouts = (FileSet((f"{stem}.npz",), npz.read), *others)
    return Benchmark(num_nodes, _YANDEX, layouts, folder_names=(stem,))


def _geom_gcn(stem: str) -> FileSet:
    splits = (f"{stem}_split_0.6_0.2_{index}.npz" for index in range(10))
    files = ("out1_node_feature_label.txt", "out1_graph_edges.txt", *splits)
    return FileSet(files, published.read_actor)


_FLICKR_FILES = ("adj_full.npz", "feats.npy", "class_map.json", "role.json")
_FLICKR = FileSet(_FLICKR_FILES, published.read_flickr)
_ARXIV = FileSet(published.OGB_FILES, published.read_arxiv)
_REDDIT = FileSet(("reddit_data.npz", "reddit_graph.npz"), published.read_reddit)

SOURCES = {
    "cora": _planetoid(2_708, "cora", "cora_v2"),
    "citeseer": _planetoid(3_327, "citeseer"),
    "pubmed": _planetoid(19_717, "pubmed"),
    "photo": _gnn_benchmark(7_650, "amazon_electronics_photo", "amazon_co_buy_photo"),
    "computers": _gnn_benchmark(13_752, "amazon_electronics_computers", "amazon_co_buy_computer"),
    "cs": _gnn_benchmark(18_333, "ms_academic_cs", "coauthor_cs"),
    "physics": _gnn_benchmark(34_493, "ms_academic_phy", "coauthor_physics"),
    "wikics": Benchmark(11_701, _WIKICS, (FileSet(("data.json",), published.read_wikics),)),
    "actor": _yandex(7_600, "actor", _geom_gcn("film"), _geom_gcn("actor")),
    "chameleon": _yandex(890, "chameleon_filtered"),
    "squirrel": _yandex(2_223, "squirrel_filtered"),
    "flickr": Benchmark(89_250, _DGL, (_FLICKR,), "flickr.zip"),
    "arxiv": Benchmark(169_343, _OGB, (_ARXIV,), "arxiv.zip", ("ogbn_arxiv",)),
    "reddit": Benchmark(232_965, _DGL, (_REDDIT,), "reddit.zip"),
}

NAMES = ("demo", *SOURCES)
