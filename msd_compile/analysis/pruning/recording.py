"""A graph's values on the calibration samples, computed layer by layer so that each layer runs once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from msd_compile.ir import Array, Graph, Input, Node, Port, Task
from msd_compile.ir.events import fires
from msd_compile.passes.flow import downstream, upstream
from msd_compile.runtime.program import Program

Batches = Sequence[Mapping[str, Array]]  # by Input node, time first

_MOST_BYTES = 1 << 30  # a layer without a map has few places in each sample, so its repair needs many samples
_SAMPLES = 4, 2048  # the fewest and the most


class SpikeCache:
    """Keeps the spikes that it has computed, and starts from them when it is asked for a later node."""

    def __init__(self, graph: Graph, batches: Batches) -> None:
        self.graph = graph
        self._known = {port.node: [batch[port.node] for batch in batches] for port in graph.inputs}

    def values(self, name: str) -> list[Array]:
        """For each batch, [time, batch, ...]. A static value has one step."""
        values = self._known.get(name) or self._run(name)
        return values if self.graph[name].signal.timed else [batch[None] for batch in values]

    def change(self, nodes: Sequence[Node]) -> None:
        self.graph = with_nodes(self.graph, nodes)
        for name in downstream(self.graph, (node.name for node in nodes)):
            self._known.pop(name, None)

    def _run(self, name: str) -> list[Array]:
        graph = self.graph
        needed = upstream(graph, [name], stop=lambda node: node.name in self._known)
        read = {source for other in needed for source in graph[other].inputs} - needed
        # A static input alone wouldn't say how many steps the samples have.
        given = sorted(read | {port.node for port in graph.inputs if graph[port.node].signal.timed})
        inputs = [Node(source, Input(graph[source].signal), (), graph[source].signal) for source in given]
        nodes = [node for node in graph.nodes if node.name in needed]
        kept = [node.name for node in nodes if _is_worth_keeping(node)]
        ports = tuple(map(Port, given))
        program = Program(replace(graph, nodes=(*inputs, *nodes), inputs=ports, outputs=(Port(name),), task=Task()))
        found: dict[str, list[Array]] = {other: [] for other in (*kept, name)}
        for batch in zip(*(self._known[source] for source in given), strict=True):
            values = program.run_nodes(dict(zip(given, batch, strict=True)), list(found))
            for other, parts in found.items():
                parts.append(values[other].astype(_smallest_type(graph[other])))
        self._known |= {other: found[other] for other in kept}
        return found[name]


def with_nodes(graph: Graph, nodes: Iterable[Node]) -> Graph:
    """`nodes` differ from those of their names only in their parameters."""
    changed = {node.name: node for node in nodes}
    return replace(graph, nodes=tuple(changed.get(node.name, node) for node in graph.nodes))


def affordable_samples(graph: Graph, one: Mapping[str, Array]) -> int:
    """How many samples like `one` a recording has room for."""
    timed = (len(values) for name, values in one.items() if graph[name].signal.timed)
    spikes = max(timed, default=graph.steps or 1) * sum(node.signal.size for node in graph.nodes if fires(node))
    return int(np.clip(_MOST_BYTES // (spikes + sum(values.nbytes for values in one.values())), *_SAMPLES))


def _is_worth_keeping(node: Node) -> bool:
    return fires(node) and not node.signal.steps


def _smallest_type(node: Node) -> type[np.generic]:
    return np.uint8 if fires(node) and node.signal.bounded((0, 255)).holds(node.signal) else np.float32
