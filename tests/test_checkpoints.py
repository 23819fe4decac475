import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import jax_filler as jf
from jax_filler.models import GCN
from jax_filler.training import chunks as chunking
from tests import toy
from tests.samples import make_checkpoints
from tests.training.two_hosts import MODEL, OPTIONS, SAMPLING

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 3)


class Killed(Exception):
    pass


def train(key=KEY, model=MODEL, problem=None, **options):
    params, history = jf.train(model, *problem or toy.problem(), key=key, **OPTIONS | options)
    return params, jax.tree.map(np.nan_to_num, history)


def interrupted(chunks, **options):
    reports = []

    def count(progress):
        reports.append(progress)
        if len(reports) == chunks:
            raise Killed

    with pytest.raises(Killed):
        train(progress=count, **options)
    return reports[-1].epoch


@pytest.fixture
def checkpoint(tmp_path):
    return jf.Checkpoints(tmp_path / "run", every_seconds=0)


@pytest.fixture(scope="module")
def first_epoch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_epoch")
    interrupted(1, checkpoint=jf.Checkpoints(folder, every_seconds=0))
    return folder


@pytest.fixture
def begun(checkpoint, first_epoch):
    shutil.copytree(first_epoch, checkpoint.folder)
    return checkpoint


@pytest.mark.parametrize(
    "options", [{"batching": SAMPLING}, {"key": KEYS}], ids=["batches", "seeds"]
)
def test_a_run_killed_twice_ends_bit_for_bit_as_an_undisturbed_one(checkpoint, options):
    assert interrupted(1, checkpoint=checkpoint, **options) == 1
    assert interrupted(1, checkpoint=checkpoint, **options) == 2
    if "key" in options:
        interrupted(3, checkpoint=checkpoint, **options)  # in a later seed
    expected = train(**options)
    toy.assert_same(train(checkpoint=checkpoint, **options), expected)
    assert len(list(checkpoint.folder.iterdir())) == 1

    reports = []
    toy.assert_same(train(checkpoint=checkpoint, progress=reports.append, **options), expected)
    assert not reports, "a finished run should not train again"


def test_a_short_run_writes_nothing_and_needs_no_orbax(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    toy.assert_same(train(checkpoint=jf.Checkpoints(tmp_path / "run", 1e6)), train())
    assert not list(tmp_path.iterdir())


def test_importing_the_package_leaves_orbax_out():
    code = "import sys, jax_filler; sys.exit('orbax.checkpoint' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.plumbing
def test_another_run_is_refused_and_overwrites_nothing(begun):
    graph, labels, split = toy.problem()
    plain = graph.to_graphs_tuple()
    others = {
        "model.input_dropout": {"model": GCN((), toy.CLASSES, input_dropout=0.3)},
        "learning_rate": {"learning_rate": 0.02},
        "patience": {"patience": 5},
        "batching": {"batching": SAMPLING},
        "key": {"key": jax.random.key(1)},
        "list of edges": {"problem": (graph.without_edges(), labels, split)},
        "table of features": {"problem": (plain._replace(nodes=plain.nodes + 1), labels, split)},
        "labelling or split": {"problem": (graph, labels[::-1], split)},
        "metric": {"metric": "macro-f1"},
        "class_weights": {"class_weights": "balanced"},
        "starting point": {"params": toy.random_params(MODEL)},
    }
    for name, options in others.items():
        with pytest.raises(jf.InputError, match=f"another run: its {name} is"):
            train(checkpoint=begun, **options)
    assert interrupted(1, checkpoint=begun) == 2


def test_the_same_edges_and_features_stored_in_another_way_are_the_same_graph(begun):
    graph, labels, split = toy.problem()
    plain = graph.to_graphs_tuple()
    plain = plain._replace(senders=plain.senders[::-1], receivers=plain.receivers[::-1])
    other = jf.prepare(plain, backend="bucketed", sparse_features=True)
    assert interrupted(1, checkpoint=begun, problem=(other, labels, split)) == 2


def by_layer(rate):
    return optax.multi_transform({"all": optax.adam(rate)}, {"layer_0": "all"})


def attached(rate):
    def apply(weights, graph, key=None):
        h = (
            graph.nodes
            if key is None
            else graph.nodes * jax.random.bernoulli(key, rate, graph.nodes.shape)
        )
        return jf.adapters.site("conv", conv)(h @ weights, graph)

    def conv(h, graph):
        return h + jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))

    model, params = jf.adapters.from_apply(
        apply, np.ones((6, 3), "f"), toy.problem().graph, train_apply=apply
    )
    return {"model": model, "params": params}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimizer", lambda x: {"optimizer": by_layer(x)}),
        ("optimizer", lambda x: {"optimizer": optax.chain(optax.scale(np.full(3, -x, "f")))}),
        ("model", lambda x: {"model": GCN((4,), 3, activation=lambda z: jax.nn.leaky_relu(z, x))}),
        ("model", attached),
        ("metric", lambda x: {"metric": lambda y, p: (p[np.arange(len(y)), y] ** x).mean()}),
    ],
    ids=["within multi_transform", "in an array", "activation", "attached", "metric"],
)
@pytest.mark.plumbing
def test_the_users_own_functions_are_told_apart(checkpoint, name, options):
    interrupted(1, checkpoint=checkpoint, **options(0.1))
    with pytest.raises(jf.InputError, match=f"its {name} is another function"):
        train(checkpoint=checkpoint, **options(0.2))
    assert interrupted(1, checkpoint=checkpoint, **options(0.1)) == 2


@pytest.mark.filterwarnings("ignore:Other versions wrote this checkpoint")
@pytest.mark.parametrize("version", [1, 2, 3, 4])
@pytest.mark.parametrize("name", make_checkpoints.RUNS)
def test_a_sample_of_each_format_resumes(tmp_path, version, name):
    folder = shutil.copytree(
        Path(make_checkpoints.__file__).with_name(f"checkpoints-{version}") / name, tmp_path / name
    )
    reports, run = [], make_checkpoints.RUNS[name]
    resumed = run(checkpoint=jf.Checkpoints(folder, 0), progress=reports.append)
    assert reports[0].epoch == 2
    toy.assert_close(resumed[0], run()[0])
    assert [path.name[:10] for path in folder.iterdir()] == ["jax_filler"]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("buffer", {"balance": 2.0}, "balance is 0.5, not 2.0"),
        ("buffer", {"learning_rate": 0.5}, "learning_rate is 0.01, not 0.5"),
        ("buffer", {"track_robustness": 0.5}, "track_robustness is None, not 0.5"),
        ("sampled", {"batching": jf.NeighborSampling((3,), 8)}, r"fanout is \[2\], not \[3\]"),
        ("sampled", {"model": GCN((), 3, dropout=0.1)}, "model.dropout is 0.5, not 0.1"),
        ("optimizer", {"optimizer": None}, "optimizer is the caller's, not Adam"),
    ],
)
@pytest.mark.plumbing
def test_an_older_format_still_refuses_another_run(tmp_path, version, name, options, message):
    samples = Path(make_checkpoints.__file__).with_name(f"checkpoints-{version}")
    checkpoint = jf.Checkpoints(shutil.copytree(samples / name, tmp_path / name))
    with pytest.raises(jf.InputError, match=message):
        make_checkpoints.RUNS[name](checkpoint=checkpoint, **options)


def test_a_half_written_checkpoint_is_passed_over(begun):
    half = begun.folder / "jax_filler_2.orbax-checkpoint-tmp"
    shutil.copytree(begun.folder / "jax_filler_1", half)
    shutil.rmtree(half / "state")
    assert interrupted(1, checkpoint=begun) == 2
    assert [path.name for path in begun.folder.iterdir()] == ["jax_filler_2"]


@pytest.mark.parametrize("room", [0, 2000], ids=["at once", "within orbax"])
def test_a_failed_write_keeps_the_last_checkpoint(begun, room):
    resource = pytest.importorskip("resource")
    large = [[np.random.default_rng(0).random(10_000)]]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match="No checkpoint could be written"):
            begun.save(SimpleNamespace(record={}, functions={}), large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in begun.folder.iterdir()] == ["jax_filler_1"]
    assert interrupted(1, checkpoint=begun) == 2


def test_other_shapes_a_newer_format_and_damage_are_named(begun):
    run = json.loads((begun.folder / "jax_filler_1" / "run" / "metadata").read_text())
    begun.save(SimpleNamespace(**run), [[np.zeros(3), np.zeros((0, 2))]])
    with pytest.raises(jf.InputError, match="other shapes"):
        train(checkpoint=begun)
    latest = begun.folder / "jax_filler_2"
    shutil.rmtree(latest / "state")
    with pytest.raises(jf.InputError, match="damaged"):
        train(checkpoint=begun)
    (latest / "run" / "metadata").write_text(json.dumps(run | {"format": 5}))
    with pytest.raises(jf.InputError, match="format 5"):
        train(checkpoint=begun)


def test_a_file_or_a_bare_path_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(jf.InputError, match="is a file"):
        jf.Checkpoints(tmp_path / "file" / "run")
    with pytest.raises(jf.InputError, match=r"Checkpoints\(folder\)"):
        train(checkpoint=tmp_path)


def test_slow_epochs_come_one_at_a_time():
    assert [chunking.next_chunk(seconds) for seconds in (0.01, 2, 120)] == [100, 5, 1]


def test_sigterm_saves_the_state_and_then_ends_the_process(tmp_path):
    code = (
        "import signal, sys; import jax_filler as jf; from tests.test_checkpoints import train\n"
        "stop = lambda _: signal.raise_signal(signal.SIGTERM)\n"
        "train(checkpoint=jf.Checkpoints(sys.argv[1], every_seconds=1e6), progress=stop)"
    )
    ended = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[1])
    assert ended.returncode == -signal.SIGTERM
    reports = []
    toy.assert_same(train(checkpoint=jf.Checkpoints(tmp_path), progress=reports.append), train())
    assert not reports or reports[0].epoch > 2  # A fresh run would first report epoch 1.
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
