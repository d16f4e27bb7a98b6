"""Planning matrix products of signals."""

from msd_compile import ir
from msd_compile.ir import Node, Signal
from msd_compile.runtime.backend import DENSE
from msd_cpu.kernels.coincidences import CoincidenceArguments, Operand, count_coincidences
from msd_cpu.kernels.driver import KernelCall
from msd_cpu.kernels.products import ProductArguments, multiply_matrices
from msd_cpu.kernels.tiles import WORD, Tensor
from msd_cpu.plan import matrices
from msd_cpu.plan.builder import PlanBuilder
from msd_cpu.plan.memory import View, has_no_gaps, round_up
from msd_cpu.plan.tiling import Tiling


def plan_product(builder: PlanBuilder, node: Node, op: ir.MatMul) -> None:
    target = builder.views[node.name] = matrices.room_for(builder, node.signal)
    tiling = builder.tiling(matrices.as_stored(node.signal), work=op.terms)
    if all(builder.graph[name].signal.kind == "spikes" for name in node.inputs):
        builder.add_stage(tiling, [_coincidence_call(builder, node, op, tiling, target.tensor)], "coincidences")
    else:
        builder.add_stage(tiling, [_product_call(builder, node, op, target.tensor)], DENSE)


def _product_call(builder: PlanBuilder, node: Node, op: ir.MatMul, target: Tensor) -> KernelCall:
    left, right = map(builder.view, node.inputs)
    right = matrices.with_whole_rows(builder, right, builder.graph[node.inputs[1]].signal)
    arguments = ProductArguments(
        left=matrices.for_kernel(builder, left),
        left_columns=builder.constants.array(left.axes[-1]),
        right=matrices.for_kernel(builder, right),
        terms=op.terms,
        target=target,
    )
    return builder.call(multiply_matrices(), arguments)


def _coincidence_call(builder: PlanBuilder, node: Node, op: ir.MatMul, tiling: Tiling, target: Tensor) -> KernelCall:
    left, right = (_packable(builder, builder.view(name), builder.graph[name].signal) for name in node.inputs)
    row_bytes = 4 * round_up(max(tiling.columns, tiling.channels), WORD)
    size = row_bytes * round_up(op.terms, WORD) // WORD
    words = builder.scratch(2 * size)._replace(row=row_bytes, pixel=4)
    turned = View(right.tensor, (*right.axes[:-2], right.axes[-1], right.axes[-2]))
    operands = _operand(builder, left, words), _operand(builder, turned, words.moved(size))
    return builder.call(count_coincidences(), CoincidenceArguments(*operands, op.terms, target))


def _packable(builder: PlanBuilder, view: View, signal: Signal) -> View:
    return view if has_no_gaps(view.axes[-2]) else matrices.with_whole_rows(builder, view, signal)


def _operand(builder: PlanBuilder, view: View, words: Tensor) -> Operand:
    """The last axis of `view` has the terms."""
    terms = view.axes[-1]
    return Operand(*matrices.for_kernel(builder, view), builder.constants.array(terms), has_no_gaps(terms), words)
