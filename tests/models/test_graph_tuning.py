from dataclasses import replace

import numpy as np
import pytest
import torch

import msd_compile as msd
from msd_compile import compiler, ir
from msd_compile.data import open_dataset
from msd_compile.data.scenes import write_scenes
from msd_compile.ir.task import BoxDecoder
from msd_compile.models.graph_tuning import GraphNetwork, check_tunable, fine_tuned
from msd_compile.models.sizes import STRIDES
from msd_compile.passes.remove_channels import RemoveChannels
from msd_compile.runtime.program import Program
from support.msd_on_grid import grid_msd


def narrowed_msd(**options):
    """Without each population's first channel, and an input for it."""
    network, x = grid_msd(steps=2, hw=(32, 64), batch=2, **options)
    graph = compiler.lower(msd.from_torch(network, x))
    first = {node.name: [0] for node in graph.nodes if isinstance(node.op, ir.Neuron)}
    return replace(RemoveChannels(first)(graph), task=ir.Task(decoder=BoxDecoder(STRIDES, nms=0.6))), x


def test_the_network_starts_as_the_graph_and_folds_back_into_it():
    graph, x = narrowed_msd(events=True)
    # Off the grid, so that no potential lies right on its threshold, where rounding would decide.
    nudged = (
        replace(node, op=replace(node.op, bias=node.op.bias + 2**-12)) if isinstance(node.op, ir.Neuron) else node
        for node in graph.nodes
    )
    graph = replace(graph, nodes=tuple(nudged)).deployed()
    network = GraphNetwork(graph)
    network.start_norms(x, 2)
    ops = network.ops()
    folded = replace(graph, nodes=tuple(replace(node, op=ops.get(node.name, node.op)) for node in graph.nodes))
    wanted, refolded = (Program(each, "reference").run(x).outputs for each in (graph, folded))
    with torch.no_grad():
        for exact, in_torch, again in zip(wanted, network(x, 2), refolded, strict=True):
            np.testing.assert_array_equal(in_torch, exact)
            np.testing.assert_array_equal(again, exact)


@pytest.fixture
def dataset(tmp_path):
    """Its last class has no label."""
    write_scenes(tmp_path / "set", count=4)
    scenes = open_dataset(tmp_path / "set", "train")
    return scenes.with_classes((*scenes.classes, "unlabelled"))


def test_fine_tuning_follows_its_teacher_and_keeps_the_widths(dataset):
    graph, _ = narrowed_msd(classes=len(dataset.classes))
    check_tunable(graph, dataset)
    sees_objects_everywhere = (
        replace(node, op=replace(node.op, bias=node.op.bias + 20)) if node.name.endswith("classes.readout") else node
        for node in graph.nodes
    )
    teacher = replace(graph, nodes=tuple(sees_objects_everywhere))
    tuned = ir.verify(fine_tuned(graph, teacher, dataset, epochs=2))
    assert [node.signal for node in tuned.nodes] == [node.signal for node in graph.nodes]
    for head in ("head8", "head16", "head32"):
        assert tuned[f"{head}.classes.readout"].op.bias[-1] > graph[f"{head}.classes.readout"].op.bias[-1]

    other_neurons = tuple(
        replace(node, op=replace(node.op, decay=0.5)) if isinstance(node.op, ir.Neuron) else node
        for node in graph.nodes
    )
    with pytest.raises(msd.Error, match="only a spiking MSD"):
        check_tunable(replace(graph, nodes=other_neurons), dataset)


def test_labels_correct_the_teacher_but_only_on_their_own_classes(dataset):
    labelled = np.array(list(dataset.class_counts().values())) > 0
    graph, _ = narrowed_msd(classes=len(dataset.classes))

    def scoring(logit):
        """`logit` for every class, everywhere."""
        nodes = (
            replace(node, op=replace(node.op, weight=0 * node.op.weight, bias=np.full_like(node.op.bias, logit)))
            if node.name.endswith("classes.readout")
            else node
            for node in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes))

    bias = fine_tuned(scoring(1), scoring(2), dataset, epochs=2)["head8.classes.readout"].op.bias
    np.testing.assert_array_equal(bias < 1, labelled)
