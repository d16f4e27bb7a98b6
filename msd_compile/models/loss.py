"""The detection loss: many cells learn each object's box, and one or all of those learn to report it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msd_compile.models.batches import NO_OBJECT
from msd_compile.models.sizes import STRIDES

MANY = 8  # cells for each object in the one-to-many assignment
IDEAL_CELLS = 2.8  # an object suits the scale at which it is this many cells wide
SHARPNESS = 0.5  # how fast a cell's one-to-many target falls as it fits an object less well than the best one
BOX_WEIGHT = 5.0
OWN_SCORE = 3.0  # how much a cell's own score counts in the one-to-one assignment
LEAST_BOX_WEIGHT = 0.1  # of an object's best cell at each scale, so that no scale's box branch goes untrained


def detection_loss(
    outputs: Sequence[Tensor],
    dense_logits: Sequence[Tensor],
    labels: Tensor,
    class_weights: Tensor,
    *,
    one_to_one: bool = True,
) -> Tensor:
    """`outputs` are MSD's, and `dense_logits` the one-to-many head's. `labels` are padded as in a `Batch`.

    No shape here depends on a value, so a GPU never waits for the host.
    """
    logits = _join(outputs[0::2])
    sides = _join(outputs[1::2])
    dense = _join(dense_logits)
    centres, strides = _cells(outputs[0::2])
    reach = functional.softplus(sides) * strides[:, None]
    boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)

    with torch.no_grad():
        corners, classes = labels[..., :4], labels[..., 4].long()
        overlap = _overlap(corners[:, :, None], boxes[:, None])[0]
        fit = _prior(corners, centres, strides) + 4 * overlap.clamp(min=0.01).log()
        fit = fit.masked_fill(classes[..., None] == NO_OBJECT, -torch.inf)
        classes = classes.clamp(min=0)

        # Each score takes part in its own assignment, so a cell that leads is made the only one.
        many = _assign(fit + 0.5 * _log_scores(dense if one_to_one else logits, classes), MANY)
        closeness = (many.of_pairs(fit) - many.of_objects(fit.amax(-1))).mul(SHARPNESS).exp()
        best_overlap = many.of_objects(overlap.amax(-1)).clamp(min=0.2)
        many_target = many.class_targets(closeness * best_overlap, classes, len(class_weights))
        reporting, target = many, many_target
        if one_to_one:
            reporting = _assign(fit + OWN_SCORE * _log_scores(logits, classes), 1)
            target = reporting.class_targets(reporting.of_pairs(overlap).clamp(min=0.2), classes, len(class_weights))

        scales = [_assign(part, 1) for part in fit.split([m[0, 0].numel() for m in dense_logits], -1)]
        at_each_scale = _Assignment(*(torch.cat(parts, 1) for parts in zip(*scales, strict=True)))
        owner = reporting.owner.where(reporting.taken, many.owner.where(many.taken, at_each_scale.owner))
        box_target = corners.take_along_dim(owner[..., None], 1)
        weight = (torch.maximum(target, many_target) * class_weights).amax(-1)
        weight = weight.maximum(LEAST_BOX_WEIGHT * at_each_scale.taken)

    misfit = 1 - _generalised_overlap(boxes, box_target)
    box_loss = (misfit * weight).sum() / weight.sum().clamp(min=1)
    class_loss = _class_loss(logits, target, class_weights) + _class_loss(dense, many_target, class_weights)
    return class_loss + BOX_WEIGHT * box_loss


class _Assignment(NamedTuple):
    """Both are [batch, cells], as is what the methods give."""

    taken: Tensor
    owner: Tensor  # the number of an object, which means nothing where the cell is not taken

    def of_objects(self, values: Tensor) -> Tensor:
        """`values` are [batch, objects]."""
        return values.gather(1, self.owner)

    def of_pairs(self, values: Tensor) -> Tensor:
        """`values` are [batch, objects, cells]."""
        return values.gather(1, self.owner[:, None])[:, 0]

    def class_targets(self, scores: Tensor, classes: Tensor, class_count: int) -> Tensor:
        """[batch, cells, classes]: each taken cell's score, in its object's class."""
        is_its_class = self.of_objects(classes)[..., None] == torch.arange(class_count, device=classes.device)
        return scores[..., None].where(self.taken[..., None] & is_its_class, 0)


def _log_scores(logits: Tensor, classes: Tensor) -> Tensor:
    """[batch, objects, cells]: each cell's score for each object's class."""
    return functional.logsigmoid(logits).mT.take_along_dim(classes[..., None], 1)


def _class_loss(logits: Tensor, target: Tensor, class_weights: Tensor) -> Tensor:
    total = functional.binary_cross_entropy_with_logits(logits, target, class_weights, reduction="sum")
    return total / (target * class_weights).sum().clamp(min=1)


def _join(maps: Sequence[Tensor]) -> Tensor:
    """[batch, cells of every scale, channels]"""
    return torch.cat([m.float().flatten(2).transpose(1, 2) for m in maps], 1)


def _cells(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each cell's centre (x, y) in pixels, and its stride."""
    centres, strides = [], []
    for m, stride in zip(maps, STRIDES, strict=True):
        rows, columns = (torch.arange(side, device=m.device) + 0.5 for side in m.shape[2:])
        centres.append(torch.cartesian_prod(rows, columns).flip(1) * stride)
        strides.append(torch.full((len(centres[-1]),), stride, device=m.device))
    return torch.cat(centres), torch.cat(strides)


def _prior(corners: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """[batch, objects, cells]: the log of how well a cell's place and scale suit an object; -inf outside it."""
    left, top, right, bottom = corners[:, :, None].unbind(-1)
    width, height = right - left, bottom - top
    across = (centres[:, 0] - (left + right) / 2).abs()
    down = (centres[:, 1] - (top + bottom) / 2).abs()
    # An object smaller than the finest cell still gets the cell that it lies in.
    inside = (across <= width.clamp(min=STRIDES[0]) / 2) & (down <= height.clamp(min=STRIDES[0]) / 2)
    ideal_stride = ((width * height).sqrt() / IDEAL_CELLS).clamp(STRIDES[0], STRIDES[-1])
    distance = (across.square() + down.square()) / ideal_stride.square()
    return torch.where(inside, -distance - 2 * (strides / ideal_stride).log2().square(), -torch.inf)


def _assign(merit: Tensor, count: int) -> _Assignment:
    """Each object claims its `count` best cells, and the best claim to a cell wins."""
    best = merit.topk(min(count, merit.shape[-1]), -1)
    claim, owner = torch.full_like(merit, -torch.inf).scatter_(-1, best.indices, best.values).max(1)
    return _Assignment(claim.isfinite(), owner)


def _overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU of boxes given by their corners, and the area of their union."""
    width, height = (a[..., k + 2].minimum(b[..., k + 2]) - a[..., k].maximum(b[..., k]) for k in (0, 1))
    shared = width.clamp(min=0) * height.clamp(min=0)
    union = _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - shared
    return shared / union, union


def _generalised_overlap(a: Tensor, b: Tensor) -> Tensor:
    overlap, union = _overlap(a, b)
    hull = _area(a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:]))
    return overlap - (hull - union) / hull


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).unbind(-1)
    return width * height
