import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import jax_filler as jf
from jax_filler.adapters import graph_from_networkx, graph_from_scipy


def as_matrix(graph):
    matrix = np.zeros((len(graph.nodes),) * 2)
    np.add.at(matrix, (graph.senders, graph.receivers), graph.edges[:, 0])
    return matrix


@pytest.mark.parametrize("form", [scipy.sparse.csc_matrix, scipy.sparse.coo_array, np.asarray])
def test_scipy_keeps_direction_and_weights(form):
    rng = np.random.default_rng(0)
    matrix, features = rng.integers(0, 3, (6, 6)), rng.integers(0, 2, (6, 4))
    graph = graph_from_scipy(form(matrix), form(features))
    np.testing.assert_array_equal(as_matrix(graph), matrix)
    np.testing.assert_array_equal(graph.nodes, features)
    assert graph.n_edge.tolist() == [np.count_nonzero(matrix)]


def test_scipy_stored_zero_is_no_edge_and_the_input_stays():
    matrix = scipy.sparse.csr_array((np.float32([0, 2]), ([0, 1], [1, 0])), shape=(2, 2))
    assert graph_from_scipy(matrix, np.eye(2)).senders.tolist() == [1]
    assert matrix.nnz == 2
    with pytest.raises(jf.InputError, match=r"are \[2, 2\] and \[3, 3\]"):
        graph_from_scipy(matrix, np.eye(3))
    with pytest.raises(jf.InputError, match="Feature 0 of node 1 is nan"):
        graph_from_scipy(matrix, [[1], [np.nan]])


@pytest.mark.parametrize("kind", ["Graph", "DiGraph", "MultiGraph", "MultiDiGraph"])
def test_networkx_equals_its_own_adjacency(kind):
    nx = pytest.importorskip("networkx")
    network = getattr(nx, kind)()
    for age, node in enumerate(["z", "007", ("a", 1), "alone"]):
        network.add_node(node, age=age, place=[age + 1, 0])
    network.add_weighted_edges_from(
        [("z", "007", 2), ("z", "007", 3), (("a", 1), "z", 5), ("007", "007", 7)]
    )
    graph = graph_from_networkx(network, ["place", "age"], edge_features="weight")
    np.testing.assert_array_equal(as_matrix(graph), nx.to_numpy_array(network))
    assert graph.nodes.tolist() == [[age + 1, 0, age] for age in range(4)]


def test_networkx_without_edges_and_with_bad_attributes():
    network = pytest.importorskip("networkx").empty_graph(["a", "b"])
    assert graph_from_networkx(network, np.eye(2), edge_features="weight").edges.shape == (0, 1)
    with pytest.raises(jf.InputError, match="has 2 nodes"):
        graph_from_networkx(network, np.eye(3))
    network.nodes["a"]["x"] = [1, 2]
    for value, message in [(None, "no attribute 'x'"), ("red", "not numeric"), (1, "but 2")]:
        network.nodes["b"]["x"] = value
        with pytest.raises(jf.InputError, match=f"Node 'b'.*{message}"):
            graph_from_networkx(network, "x")


def test_no_optional_library_is_imported():
    optional = {"torch", "torch_geometric", "networkx", "equinox", "haiku"}
    code = f"import sys, jax_filler.adapters; print(*({optional} & sys.modules.keys()), end='')"
    assert subprocess.check_output([sys.executable, "-c", code]) == b""


def test_a_dataframe_is_matched_to_the_nodes_by_its_index():
    import pandas as pd

    network = pytest.importorskip("networkx").Graph([(2, 0), (0, 1)])
    table = pd.DataFrame({"own id": [0.0, 1.0, 2.0]})
    assert jf.adapters.graph_from_networkx(network, table).nodes[:, 0].tolist() == [2, 0, 1]
    with pytest.raises(jf.InputError, match="lacks the node 2"):
        jf.adapters.graph_from_networkx(network, table.set_axis([0, 1, 5]))
    adjacency = pd.DataFrame([[0, 1, 0], [0, 0, 0], [0, 0, 0]], [2, 0, 1], [0, 1, 2])
    graph = jf.adapters.graph_from_scipy(adjacency, table)
    assert graph.nodes[[*graph.senders, *graph.receivers], 0].tolist() == [2, 1]
