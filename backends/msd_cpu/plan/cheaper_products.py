"""Rewriting matrix products, and the sums around them, into forms that give the same whole numbers for less work."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from msd_compile import ir
from msd_compile.ir import Graph, Node
from msd_compile.ir.builder import stem
from msd_compile.runtime.backend import Probe
from msd_cpu.native.processor import LANES


def with_cheaper_products(graph: Graph, probes: Mapping[str, Probe]) -> tuple[Graph, dict[str, str]]:
    """Also returns, for each probed node whose total alone is needed, a smaller one with the same total."""
    rewriter, moved = _ProductRewriter(graph), {}
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += rewriter.reordered(node) or rewriter.pool_as_product(node) or [node]
        probe = probes.get(node.name)
        if probe and probe.only_total and (parts := rewriter.with_same_total(node)):
            nodes += parts
            moved[node.name] = parts[-1].name
    return replace(graph, nodes=tuple(nodes)), moved


class _ProductRewriter:
    """Each method gives the nodes that stand for one, or None if it doesn't apply."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers = itertools.count(len(graph.nodes))  # to tell new nodes' names from all others

    def reordered(self, node: Node) -> list[Node] | None:
        """Attention on spikes, (Q K) V with or without a scale, in the order that takes fewer operations.

        Both products are then of whole numbers, and so exact. The scale comes last. Q K stays, for any other reader.
        """
        graph = self._graph
        if type(node.op) is not ir.MatMul:
            return None
        scores, values = (graph[name] for name in node.inputs)
        scale = ir.Affine(np.ones(()), np.zeros(()))
        if type(scores.op) is ir.Affine and not scores.op.scale.ndim and not scores.op.shift.any():
            scale, scores = scores.op, graph[scores.inputs[0]]
        if type(scores.op) is not ir.MatMul:
            return None
        queries, keys = (graph[name] for name in scores.inputs)

        def cost(left: Node, right: Node) -> int:
            return left.signal.size * right.signal.shape[-1]

        context = self._product(node, keys, values)
        if cost(keys, values) + cost(queries, context) < cost(queries, keys) + cost(scores, values):
            parts = [context, self._product(node, queries, context)]
        else:
            parts = [self._product(node, scores, values)]
        if any(part.signal.bounds is None for part in parts):
            return None
        if scale.scale == 1:
            return [*parts[:-1], replace(node, inputs=parts[-1].inputs, op=parts[-1].op)]
        return [*parts, replace(node, op=scale, inputs=(parts[-1].name,))]

    def pool_as_product(self, node: Node) -> list[Node] | None:
        """A sum over all rows, as of tokens. Its channels are too few to fill a vector, and its columns aren't."""
        if type(node.op) is not ir.Pool or node.op.reduce != "sum":
            return None
        source = self._graph[node.inputs[0]]
        shape = source.signal.shape
        if len(shape) != 3 or node.op.window != ir.Window((shape[1], 1), node.op.window.stride):
            return None
        if node.signal.shape[2] != shape[2] or shape[0] >= min(LANES, shape[2]) or source.signal.substeps > 1:
            return None
        *ones, sums = self._column_sums(node, source)
        return [*ones, replace(node, op=sums.op, inputs=sums.inputs)]

    def with_same_total(self, node: Node) -> list[Node] | None:
        """All of Q K sums to the same as the column sums of Q, each times that row sum of K."""
        if type(node.op) is not ir.MatMul or len(node.signal.shape) == 2:
            return None
        queries, keys = (self._graph[name] for name in node.inputs)
        *leading, rows, columns = range(len(keys.signal.shape))
        turned = self._node(node, ir.Transpose((*leading, columns, rows)), keys)
        left, right = self._column_sums(node, queries), self._column_sums(node, turned)
        total = self._node(node, ir.Elementwise("mul", (None, None)), left[-1], right[-1])
        return [turned, *left, *right, total] if total.signal.bounds else None

    def _column_sums(self, origin: Node, matrices: Node) -> list[Node]:
        *leading, rows, _ = matrices.signal.shape
        ones = [self._node(origin, ir.Constant(np.ones((*leading, 1, rows), np.int32)))]
        if matrices.signal.timed:
            ones.append(self._node(origin, ir.Repeat(matrices.signal.steps), ones[0]))
        return [*ones, self._product(origin, ones[-1], matrices)]

    def _product(self, origin: Node, left: Node, right: Node) -> Node:
        return self._node(origin, ir.MatMul(left.signal.shape[-1]), left, right)

    def _node(self, origin: Node, op: ir.Op, *inputs: Node) -> Node:
        names = (f"{stem(origin.name)}#{number}" for number in self._numbers)
        name = next(name for name in names if name not in self._graph)
        return Node(name, op, tuple(each.name for each in inputs), op.infer(*(each.signal for each in inputs)))
