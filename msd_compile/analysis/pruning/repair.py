"""Refit what is left of a network, layer after layer, to the currents that the whole network had.

Each layer reads the spikes of the repaired layers before it, so it also makes up for their errors.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from msd_compile.analysis.pruning.currents import WIDEST, Current, damping
from msd_compile.analysis.pruning.recording import Batches, SpikeCache, with_nodes
from msd_compile.ir import Array, Graph, Layer, SynapseLayer
from msd_compile.ir.builder import stem
from msd_compile.passes.flow import downstream

MOST_GAIN = 1.5  # a current that is mostly lost would only come back as noise
TOLERATED_NOISE = 0.03  # the share of a current's variance that a fit may leave unexplained before it is damped more


def repaired(graph: Graph, wanted: Mapping[Current, Array], lost_inputs: set[str], batches: Batches) -> Graph:
    """`wanted` has [places, outputs] for each current. Only what follows the Convs `lost_inputs` is refitted."""
    recording = SpikeCache(graph.deployed(), batches)
    disturbed = downstream(graph, lost_inputs)
    for current, target in wanted.items():
        if not disturbed.isdisjoint(current.convs):
            weights, bias = _refitted(graph, current, current.patches(recording), target)
            recording.change(current.with_weights(graph, weights, bias))
    refitted = set(map(stem, disturbed))
    layers = (_without_zeros(layer) if stem(layer.name) in refitted else layer for layer in graph.layers)
    return replace(with_nodes(graph, recording.graph.nodes), layers=tuple(layers))


def _without_zeros(layer: Layer) -> Layer:
    """A weight that training left at zero doesn't stay there."""
    if not isinstance(layer, SynapseLayer):
        return layer
    return replace(layer, nonzero=np.full_like(layer.nonzero, layer.shape[0] // layer.groups))


def _refitted(graph: Graph, current: Current, patches: Array, target: Array) -> tuple[Array, Array]:
    """Damped least squares, scaled up to the spread that the current had.

    A regression alone shrinks each current toward its mean. Fewer neurons then reach their threshold, layer by layer.
    """
    weights = current.weights(graph)
    mean, wanted_mean = patches.mean(0) * current.has_bias, target.mean(0) * current.has_bias
    patches, target = patches - mean, target - wanted_mean
    if len(weights) <= WIDEST:
        weights += _correction(patches, target - patches @ weights, np.square(target).sum())
    found, wanted = (np.sqrt(np.square(values).mean(0)) for values in (patches @ weights, target))
    weights *= np.divide(wanted, found, out=np.ones_like(found), where=found > 0).clip(max=MOST_GAIN)
    return weights, wanted_mean - mean @ weights


def _correction(patches: Array, error: Array, power: float) -> Array:
    """The change of weights that makes up for `error`, in currents whose squares sum to `power`.

    What no weights explain comes from spikes that flipped by chance. Fitting those would spoil the trained weights.
    """
    covariance, shortfall = (patches.T @ patches).astype(np.float64), patches.T @ error
    holding = np.diag(damping(covariance.diagonal()))
    change = np.linalg.solve(covariance + holding, shortfall)
    noise = np.square(error - patches @ change.astype(np.float32)).sum() / (power or 1)
    if noise <= TOLERATED_NOISE:
        return change
    return np.linalg.solve(covariance + holding * noise / TOLERATED_NOISE, shortfall)
