import math

import pytest
import torch
from torch.nn import functional

from msd_compile.models import loss
from msd_compile.models.batches import padded_labels
from msd_compile.models.loss import detection_loss
from msd_compile.models.sizes import STRIDES


@pytest.mark.parametrize("labels", [[], [[30.0, 30, 31, 31, 1]], [[0.0, 0, 64, 64, 0], [20, 20, 44, 40, 1]]])
def test_each_object_however_small_raises_exactly_one_cell(labels):
    outputs = [torch.full((1, c, 64 // s, 64 // s), v) for s in (8, 16, 32) for c, v in ((2, -9.0), (4, 1.0))]
    dense = [logits.clone().requires_grad_() for logits in outputs[0::2]]
    loss = detection_loss(
        [o.requires_grad_() for o in outputs], dense, padded_labels([torch.tensor(labels).view(-1, 5)]), torch.ones(2)
    )
    loss.backward()
    assert loss.isfinite()
    assert sum((logits.grad < 0).sum() for logits in outputs[0::2]) == len(labels)
    assert sum((logits.grad < 0).sum() for logits in dense) >= len(labels)


def test_every_scale_learns_the_box_of_an_object_that_suits_only_one():
    outputs = [torch.zeros(1, c, 128 // s, 128 // s, requires_grad=True) for s in (8, 16, 32) for c in (1, 4)]
    detection_loss(outputs, outputs[0::2], torch.tensor([[[36.0, 36, 60, 60, 0]]]), torch.ones(1)).backward()
    assert all(sides.grad.any() for sides in outputs[1::2])


def overlaps(a, b):
    """IoU and generalised IoU."""
    shared = (a[2:].minimum(b[2:]) - a[:2].maximum(b[:2])).clamp(min=0).prod()
    union = (a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared
    hull = (a[2:].maximum(b[2:]) - a[:2].minimum(b[:2])).prod()
    return shared / union, shared / union - 1 + union / hull


def cells_of(outputs, dense, sample):
    """Each cell's stride, centre, box, logits and dense logits."""
    for stride, logits, sides, dense_logits in zip(STRIDES, outputs[0::2], outputs[1::2], dense, strict=True):
        for row in range(logits.shape[2]):
            for column in range(logits.shape[3]):
                centre, here = (torch.tensor([column, row]) + 0.5) * stride, (sample, slice(None), row, column)
                reach = functional.softplus(sides[here]) * stride
                box = torch.cat([centre - reach[:2], centre + reach[2:]])
                yield stride, centre, box, logits[here], dense_logits[here]


def winners(merits, count):
    """The object of each cell that is taken. `merits` is by object and cell."""
    claims = []
    for owner in {owner for owner, _ in merits}:
        own = [(merit, cell, owner) for (other, cell), merit in merits.items() if other == owner]
        claims += sorted(own)[-count:]
    return {cell: owner for _, cell, owner in sorted(claims)}


def plain_targets(cells, objects, one_to_one):
    """For one picture: both heads' class targets, and each cell's least box weight and object."""
    fit, overlap, classes = {}, {}, objects[:, 4].int().tolist()
    for owner, corners in enumerate(objects[:, :4]):
        size = corners[2:] - corners[:2]
        ideal = min(max(size.prod().sqrt().item() / loss.IDEAL_CELLS, 8), 32)
        for cell, (stride, centre, box, _, _) in enumerate(cells):
            overlap[owner, cell] = overlaps(corners, box)[0].item()
            offset = (centre - corners[:2] - size / 2).abs()
            if (offset <= size.clamp(min=8) / 2).all():
                prior = -(offset / ideal).square().sum().item() - 2 * math.log2(stride / ideal) ** 2
                fit[owner, cell] = prior + 4 * math.log(max(overlap[owner, cell], 0.01))

    def with_scores(weight, column):
        return {(o, c): fit[o, c] + weight * functional.logsigmoid(cells[c][column][classes[o]]) for o, c in fit}

    def best(values, owner):
        return max(value for (other, _), value in values.items() if other == owner)

    (one_target, many_target), least, owners = torch.zeros(2, len(cells), 2), torch.zeros(len(cells)), {}
    for stride in STRIDES:
        owners |= winners({(o, c): merit for (o, c), merit in fit.items() if cells[c][0] == stride}, 1)
    least[list(owners)] = loss.LEAST_BOX_WEIGHT
    for cell, owner in winners(with_scores(0.5, 4 if one_to_one else 3), loss.MANY).items():
        closeness = math.exp(loss.SHARPNESS * (fit[owner, cell] - best(fit, owner)))
        many_target[cell, classes[owner]], owners[cell] = closeness * max(best(overlap, owner), 0.2), owner
    if not one_to_one:
        return many_target, many_target, least, owners
    for cell, owner in winners(with_scores(loss.OWN_SCORE, 3), 1).items():
        one_target[cell, classes[owner]], owners[cell] = max(overlap[owner, cell], 0.2), owner
    return one_target, many_target, least, owners


def plain_loss(outputs, dense, labels, class_weights, one_to_one):
    """The loss as the docs describe it, one picture and one cell at a time."""
    sums, totals = torch.zeros(2, 3)  # of the two class losses and the box loss, and of their weights
    for sample, objects in enumerate(labels):
        cells = list(cells_of(outputs, dense, sample))
        *targets, least, owners = plain_targets(cells, objects, one_to_one)
        for cell, (_, _, box, *logits) in enumerate(cells):
            wanted = torch.stack([target[cell] for target in targets])
            entropy = functional.binary_cross_entropy_with_logits(torch.stack(logits), wanted, reduction="none")
            sums[:2] += entropy @ class_weights
            totals[:2] += wanted @ class_weights
            if cell in owners:
                weight = max((wanted * class_weights).max(), least[cell])
                sums[2] += loss.BOX_WEIGHT * weight * (1 - overlaps(box, objects[owners[cell], :4])[1])
                totals[2] += weight
    return (sums / totals.clamp(min=1)).sum()


@pytest.mark.parametrize("one_to_one", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_the_loss_of_a_padded_batch_is_that_of_a_plain_loop(seed, one_to_one):
    torch.manual_seed(seed)
    outputs = [torch.randn(3, channels, 32 // stride, 64 // stride) for stride in STRIDES for channels in (2, 4)]
    dense, class_weights = [torch.randn_like(logits) for logits in outputs[0::2]], torch.rand(2) + 0.5
    labels = []
    for count in 2, 0, 6:
        low = torch.rand(count, 2) * torch.tensor([40, 16])
        labels.append(torch.cat([low, low + 2 + 30 * torch.rand(count, 2), torch.randint(2, (count, 1))], 1))
    padded = padded_labels(labels, few_shapes=bool(seed))
    found = detection_loss(outputs, dense, padded, class_weights, one_to_one=one_to_one)
    torch.testing.assert_close(found, plain_loss(outputs, dense, labels, class_weights, one_to_one))
