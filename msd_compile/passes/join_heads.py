"""Join the heads of attention before its neurons, not after them.

Behind the product, a layer's channels are its few heads. Behind the join, they are those that the next conv reads.
"""

from dataclasses import dataclass

import numpy as np

from msd_compile.ir import Affine, Builder, Conv, Graph, MatMul, Node, Population, Reshape, Transpose
from msd_compile.passes.base import rewrite_pruned


@dataclass(frozen=True)
class JoinHeads:
    name: str = "join-heads"

    def __call__(self, graph: Graph) -> Graph:
        joined: dict[str, str] = {}  # for the last view of each moved layer, the neurons that now stand for it

        def rule(builder: Builder, node: Node) -> str | None:
            if not isinstance(node.op, Population):
                return joined.get(node.name)
            pointwise, views = _since_product(builder, node), _views_to_conv(graph, node.name)
            if not pointwise or not views or views[-1].signal.shape[0] <= node.signal.shape[0]:
                return None
            (name,) = pointwise[0].inputs
            for step in (*views, *pointwise):
                name = builder.add(step.name, step.op, name)
            joined[views[-1].name] = name
            for view in reversed(views):  # for the layer's other readers, and for its record
                name = builder.add(view.name, _inverse(graph, view), name)
            return name

        return rewrite_pruned(graph, rule)


def _since_product(builder: Builder, neurons: Node) -> list[Node]:
    """The nodes from a matrix product up to `neurons`, if each treats all of its values alike."""
    chain, node = list[Node](), neurons
    while not isinstance(node.op, MatMul):
        is_uniform = len(node.inputs) == 1 and not any(array.ndim for _, array in node.op.arrays())
        if not is_uniform or not (node is neurons or isinstance(node.op, Affine)):
            return []
        chain.insert(0, node)
        node = builder[node.inputs[0]]
    return chain


def _views_to_conv(graph: Graph, name: str) -> list[Node]:
    """Reshapes and transposes in a row, whose last a conv reads."""
    for view in graph.readers[name]:
        if isinstance(view.op, Reshape | Transpose):
            if any(isinstance(reader.op, Conv) for reader in graph.readers[view.name]):
                return [view]
            if later := _views_to_conv(graph, view.name):
                return [view, *later]
    return []


def _inverse(graph: Graph, view: Node) -> Reshape | Transpose:
    if isinstance(view.op, Transpose):
        return Transpose(tuple(np.argsort(view.op.order).tolist()))
    return Reshape(graph[view.inputs[0]].signal.shape)
