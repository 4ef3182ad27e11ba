"""
Sets of transformations
=======================

Each object of `skexpert.transformations` is a set of transformations that preserve an image's
class. ``apply`` returns its elements: inspect them before training, since a learner treats them
all as equivalent. The photograph is scikit-image's cat.
"""

import matplotlib.pyplot as plt
from skimage import color, data, transform

from skexpert.transformations import (
    Custom,
    Deformations,
    Illumination,
    Reflections,
    Rotations,
    Scales,
    Shifts,
)

cat = transform.resize(color.rgb2gray(data.chelsea()[:, 90:390]), (64, 64))

transformation_sets = {
    "Rotations(6)": Rotations(6),
    "Rotations(3, 30) * Reflections()": Rotations(3, 30) * Reflections(),
    "Shifts(8): six of 289": Shifts(8),
    "Scales([0.7, 1.4, 2])": Scales([0.7, 1.4, 2]),
    "Deformations(5, 3)": Deformations(5, 3),
    "Illumination([2, 4, 16])": Illumination([2, 4, 16]),
    "Custom([lambda x: 1 - x])": Custom([lambda x: 1 - x]),
}
figure, rows = plt.subplots(len(transformation_sets), 6, figsize=(9, 7.4), layout="constrained")
for axes, (name, transformations) in zip(rows, transformation_sets.items(), strict=True):
    (copies,) = transformations.apply([cat])
    for ax, copy in zip(axes, copies[::57] if len(copies) > 6 else copies, strict=False):
        ax.imshow(copy, cmap="gray")
    axes[0].text(-0.1, 0.5, name, ha="right", va="center", transform=axes[0].transAxes)
for ax in rows.flat:
    ax.set_axis_off()
plt.show()
