"""A cached program's graph may grow in several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fnrnn._program.graph import Graph

THREADS, NODES = 4, 3000


def test_threads_make_each_node_once_and_number_it_in_order():
    graph, start = Graph(np.dtype("float32")), threading.Barrier(THREADS)

    def extend(thread):
        start.wait()
        view = graph.leaf("state", 0, 4)
        for index in range(NODES):
            graph.apply("mul", view, graph.leaf("row", thread, 4))
            view = graph.apply("sin" if index % 2 else "exp", view)
        return view

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            ends = set(pool.map(extend, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    assert len(ends) == 1
    assert [node.number for node in graph.nodes] == list(range(len(graph.nodes)))
    assert len(graph.nodes) == 1 + THREADS + NODES * (1 + THREADS)
