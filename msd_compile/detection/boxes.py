"""The boxes of one picture, labelled or detected."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False, slots=True)
class Boxes:
    corners: NDArray[np.float64]  # [N, 4]: left, top, right and bottom, in pixels
    classes: NDArray[np.int64]
    scores: NDArray[np.float32] | None = None  # detections have them, labels don't
    crowd: NDArray[np.bool_] | None = None  # regions where a detection is neither right nor wrong
    difficult: NDArray[np.bool_] | None = None  # objects that needn't be found, though finding one is no mistake

    @classmethod
    def labelled(
        cls, corners: ArrayLike, classes: ArrayLike, crowd: ArrayLike | None = None, difficult: ArrayLike | None = None
    ) -> "Boxes":
        return cls(
            np.asarray(corners, np.float64).reshape(-1, 4),
            np.asarray(classes, np.int64),
            crowd=None if crowd is None else np.asarray(crowd, bool),
            difficult=None if difficult is None else np.asarray(difficult, bool),
        )

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, which: NDArray[Any] | slice) -> "Boxes":
        return Boxes(
            self.corners[which],
            self.classes[which],
            None if self.scores is None else self.scores[which],
            None if self.crowd is None else self.crowd[which],
            None if self.difficult is None else self.difficult[which],
        )

    @property
    def sizes(self) -> NDArray[np.float64]:
        """Widths and heights, [N, 2]."""
        return self.corners[:, 2:] - self.corners[:, :2]

    @property
    def areas(self) -> NDArray[np.float64]:
        areas: NDArray[np.float64] = self.sizes.prod(axis=1)
        return areas

    def intersections(self, others: "Boxes") -> NDArray[np.float64]:
        """The area that each shares with each of `others`."""
        # The copies put the boxes next to each other in memory, and NumPy vectorizes only along it.
        ours, theirs = self.corners.T.copy()[:, :, None], others.corners.T.copy()[:, None, :]
        width, height = (np.minimum(ours[2:], theirs[2:]) - np.maximum(ours[:2], theirs[:2])).clip(min=0)
        shared: NDArray[np.float64] = width * height
        return shared

    @property
    def is_crowd(self) -> NDArray[np.bool_]:
        return np.zeros(len(self), bool) if self.crowd is None else self.crowd

    @property
    def is_optional(self) -> NDArray[np.bool_]:
        """Which a detector may miss at no cost."""
        return self.is_crowd if self.difficult is None else self.is_crowd | self.difficult

    def trainable(self) -> "Boxes":
        """Those that mark one clear object and have an area."""
        return self[(self.sizes.min(axis=1) > 0) & ~self.is_optional]

    def at_least(self, side: float, diagonal: float) -> "Boxes":
        sizes = self.sizes
        return self[(sizes.min(axis=1) >= side) & (np.hypot(*sizes.T) >= diagonal)] if side or diagonal else self

    def records(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """Detections as plain data, for JSON."""
        assert self.scores is not None
        rows = zip(self.classes.tolist(), self.scores.tolist(), self.corners.round(2).tolist(), strict=True)
        return [{"class": class_names[k], "score": round(score, 4), "box": box} for k, score, box in rows]
