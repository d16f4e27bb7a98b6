"""Non-maximum suppression: of the boxes of one class that overlap, only the best stays."""

import numpy as np
from numpy.typing import NDArray

from msd_compile.detection.boxes import Boxes

BLOCK = 128  # boxes that are compared with each other at once


def suppress(ranked: Boxes, iou: float, limit: int) -> Boxes:
    """The first `limit` of `ranked` that overlap no kept box of their class by more than `iou`.

    A box's fate depends only on those before it, so the many weak ones after the limit are never looked at.
    """
    kept = np.empty(0, np.intp)
    for first in range(0, len(ranked), BLOCK):
        block = np.arange(first, min(first + BLOCK, len(ranked)))
        block = block[~_clashes(ranked[kept], ranked[block], iou).any(axis=0)]
        clashes = np.triu(_clashes(ranked[block], ranked[block], iou), 1)
        alive = np.ones(len(block), bool)
        for index in np.flatnonzero(clashes.any(axis=1)):
            if alive[index]:
                alive &= ~clashes[index]
        kept = np.append(kept, block[alive])
        if len(kept) >= limit:
            break
    return ranked[kept[:limit]]


def _clashes(rows: Boxes, columns: Boxes, iou: float) -> NDArray[np.bool_]:
    shared = rows.intersections(columns)
    union = rows.areas[:, None] + columns.areas - shared
    clashes: NDArray[np.bool_] = (shared > iou * union) & (shared > 0) & (rows.classes[:, None] == columns.classes)
    return clashes
