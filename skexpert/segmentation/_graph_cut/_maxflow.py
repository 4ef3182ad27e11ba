"""The minimum cut of a sparse graph, by PyMaxflow. No other module imports it.

PyMaxflow neither releases the GIL nor checks for signals. So that Ctrl-C still works, a
large graph is solved in a child process, which runs this file as a script.
"""

import pickle
import subprocess
import sys
from collections.abc import Iterable, Iterator

import maxflow
import numpy as np
from numpy.typing import NDArray

#: Each edge's two nodes, and its capacities from the first to the second and back.
type Edges = tuple[NDArray, NDArray, NDArray, NDArray]

#: Graphs up to this size take about a second at worst.
MAX_NODES_IN_PROCESS = 2**16
#: Above this size, earlier flow is undone so that each edge is symmetric. Diffused excess needs
#: long augmenting paths, which is slower than a cold start.
_MAX_NODES_WARM_START = 2**14


def estimate_graph_bytes(n_nodes: int, n_edges: int) -> int:
    """Return the bytes that `find_source_side` allocates."""
    return 80 * n_nodes + 64 * n_edges


def find_source_side(excess: NDArray, max_edges: int, edges: Iterable[Edges]) -> NDArray:
    """Return the smallest set of nodes that maximizes its excess minus the edges leaving it."""
    if len(excess) <= MAX_NODES_IN_PROCESS:
        return _solve_max_flow(excess, max_edges, edges)
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe) as child:
        assert child.stdin
        assert child.stdout
        try:
            pickle.dump((excess, max_edges), child.stdin, protocol=5)
            for chunk in edges:
                pickle.dump(chunk, child.stdin, protocol=5)
            child.stdin.close()
            return pickle.load(child.stdout)
        except BrokenPipeError, EOFError:
            raise RuntimeError(
                f"The process cutting {len(excess):,} pixels ended with status {child.wait()}. "
                "If it ran out of memory, set block_shape."
            ) from None
        finally:
            child.kill()


def _solve_max_flow(excess: NDArray, max_edges: int, edges: Iterable[Edges]) -> NDArray:
    """Compute `find_source_side` in this process."""
    # PyMaxflow puts undecided nodes on its source side, so it gets the graph reversed.
    # Its doubles hold these integers exactly.
    graph = maxflow.GraphFloat(len(excess), max_edges)
    nodes = graph.add_grid_nodes(len(excess))
    graph.add_grid_tedges(nodes, 0.0, excess.astype(np.float64))
    for first, second, forward, backward in edges:
        if not len(first):
            continue
        flow = np.zeros(len(first))
        if len(excess) > _MAX_NODES_WARM_START:
            flow += (forward - backward) // 2
            graph.add_grid_tedges(first, flow, 0.0)
            graph.add_grid_tedges(second, 0.0, flow)
        graph.add_edges(first, second, backward + flow, forward - flow)
    graph.maxflow()
    return graph.get_grid_segments(nodes)


def _read_edges() -> Iterator[Edges]:
    """Yield the chunks of edges that the parent process writes to standard input."""
    while True:
        try:
            yield pickle.load(sys.stdin.buffer)
        except EOFError:
            return


if __name__ == "__main__":
    _excess, _max_edges = pickle.load(sys.stdin.buffer)
    pickle.dump(_solve_max_flow(_excess, _max_edges, _read_edges()), sys.stdout.buffer)
