"""The state of a fitted U-Net from which training continues."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._layers import CHANNEL_MULTIPLE, Layer
from ._weight_sharing import build_shared_weight_indices


class WarmStart(NamedTuple):
    """A fitted model's networks, ``classes_``, ``input_scaling_`` and ``has_exterior_``."""

    members: Sequence[Sequence[Layer]]
    classes: NDArray
    input_scaling: NDArray
    has_exterior: bool | None
    has_new_classes: bool = False

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of channels of each level."""
        return tuple(len(bias) for kind, _, bias in self.members[0] if kind in ("stem", "down"))

    def check_symmetries(self, group: NDArray) -> None:
        """Raise ValueError unless the networks are equivariant to ``group`` already."""
        stem = self.members[0][0].kernel
        indices = build_shared_weight_indices(group, stem.shape[2], self.widths[:1], 2)[0].kernel
        shared = np.zeros(indices.max() + 1, stem.dtype)
        shared[indices] = stem
        if not np.array_equal(shared[indices], stem):
            raise ValueError(
                "warm_start=True cannot add symmetries to a fitted network, but transformations "
                "has more of them, or the pixels are no longer oblong. Set warm_start=False to "
                "start afresh."
            )

    def adapt_to_classes(self, classes: NDArray) -> WarmStart:
        """Return the state with heads for ``classes``. A new class gets the mean score."""
        members = [
            [*layers[:-1], Layer("head", *(self._map_scores(a, classes) for a in layers[-1][1:]))]
            for layers in self.members
        ]
        has_new_classes = not np.isin(classes, self.classes).all()
        return self._replace(members=members, classes=classes, has_new_classes=has_new_classes)

    def _map_scores(self, array: NDArray, classes: NDArray) -> NDArray:
        """Rearrange the last axis of a head's kernel or bias from the fitted to ``classes``."""
        old_classes = self.classes.tolist()
        scores = array[..., : 4 * len(old_classes)].reshape(*array.shape[:-1], 4, -1)
        scores = np.concatenate([scores, scores.mean(axis=-1, keepdims=True)], axis=-1)
        columns = [old_classes.index(k) if k in old_classes else -1 for k in classes.tolist()]
        mapped = scores[..., columns].reshape(*array.shape[:-1], -1)
        padding = (0, -mapped.shape[-1] % CHANNEL_MULTIPLE)
        return np.pad(mapped, [(0, 0)] * (mapped.ndim - 1) + [padding])
