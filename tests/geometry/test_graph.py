import pickle

import numpy as np
import pytest

from rankmesh.geometry import Graph


def test_example_from_the_mpi_standard():
    graph = Graph([[1, 3], [0], [3], [0, 2]])
    assert (graph.num_nodes, graph.num_edges, graph.neighbors_of(3)) == (4, 6, [0, 2])


def test_repeated_edges_self_edges_and_lone_nodes():
    graph = Graph([[1, 0, 1], np.array([0, 0]), []])
    assert [graph.neighbors_of(node) for node in range(3)] == [[1, 0, 1], [0, 0], []]
    assert graph.num_edges == 5
    assert len({graph, pickle.loads(pickle.dumps(graph))}) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Graph([[1], [2]]), ValueError, "neighbors[1] has an edge to the missing node 2"),
        (lambda: Graph([[-1]]), ValueError, "missing node -1; nodes must be in [0, 1)"),
        (lambda: Graph([[], [0]]), ValueError, "nodes 1 and 0 disagree"),
        (lambda: Graph([[1, 1], [0]]), ValueError, "lists 1 twice and neighbors[1] lists 0 once"),
        (lambda: Graph([1, 0]), TypeError, "neighbors[0] must be a sequence of integers, got 1"),
        (lambda: Graph([[0.0]]), TypeError, "neighbors[0][0] must be an integer, got 0.0"),
        (lambda: Graph(3), TypeError, "neighbors must be a sequence of lists, one per node, got 3"),
        (lambda: Graph([[]]).neighbors_of(1), ValueError, "rank must be in [0, 1), got 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)
