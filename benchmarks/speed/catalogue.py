"""The cases by name, with their sizes and targets."""

from collections.abc import Callable
from functools import partial

from benchmarks.speed import cases, sweep, whole_runs
from benchmarks.speed.bench import Bench
from benchmarks.speed.cases import Goal
from benchmarks.speed.report import Outcome

Case = Callable[[Bench], Outcome]

_SMALL, _LARGE = [64], [256, 256]


def _epoch(graph: str, architecture: str, goal: Goal) -> Case:
    hidden = _LARGE if graph == "arxiv" else _SMALL
    return partial(cases.epoch, name=graph, architecture=architecture, hidden=hidden, goal=goal)


CASES: dict[str, Case] = {
    "check-backends": cases.check_backends,
    "check-methods": cases.check_methods,
    **{f"product-{width}": partial(cases.product, width=width) for width in (40, 256)},
    **{f"cora-{name}": _epoch("cora", name, Goal(6)) for name in ("gcn", "sage", "sgc", "gin")},
    **{f"{graph}-gat": _epoch(graph, "gat", Goal(3)) for graph in ("cora", "photo")},
    **{f"arxiv-{name}": _epoch("arxiv", name, Goal(3, gpu=2)) for name in ("gcn", "sage")},
    **{
        f"{graph}-sage": partial(cases.epoch_by_hand, name=graph)
        for graph in ("arxiv_titles", "tolokers", "photo")
    },
    "buffer": cases.buffer_epoch,
    "filler-fit": partial(cases.filler_fit, name="cora", hidden=_SMALL, goal=Goal(4)),
    "arxiv-fit": partial(cases.filler_fit, name="arxiv", hidden=_LARGE, goal=Goal(3, gpu=5)),
    "inference": cases.inference,
    "fit-in-passes": cases.fit_in_passes,
    "hardening": cases.hardening,
    "bus": cases.hardening_on_a_device,
    "serving": cases.serving,
    "tuple": sweep.on_a_tuple,
    "one-user": sweep.for_one_user,
    **{
        f"{graph}-{interface.__name__.removeprefix('in_')}": partial(interface, name=graph)
        for interface in (sweep.in_python, sweep.in_pytorch, sweep.commands)
        for graph in sweep.GRAPHS
    },
    "cora-tricks": partial(cases.cpu_tricks, name="cora", hidden=_SMALL, meant="loss"),
    "arxiv-tricks": partial(cases.cpu_tricks, name="arxiv", hidden=_LARGE, meant="turn|ReLU|tall"),
    "buffer-tricks": partial(
        cases.cpu_tricks, name="cora", hidden=_SMALL, meant="hoist", buffer=True
    ),
    "cora-tasks": partial(cases.heads, name="cora", hidden=_SMALL),
    "arxiv-tasks": partial(cases.heads, name="arxiv", hidden=_LARGE),
    "experiment": whole_runs.experiment,
    "example": whole_runs.example,
    "demo": whole_runs.demo,
    "arxiv-seed": partial(whole_runs.one_seed, protocol="filler", gigabytes=6),
    "buffer-seed": partial(whole_runs.one_seed, protocol="buffer", gigabytes=10),
    "many-rows": whole_runs.many_rows,
    "wide-fit": whole_runs.wide_fit,
}
# The most telling first, since the run stops when its time is up.
QUICK = (
    *("check-backends", "check-methods"),
    *("arxiv-gcn", "product-256", "arxiv-fit", "experiment", "cora-gcn"),
)
