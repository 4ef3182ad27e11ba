"""
Equivariant segmentation
========================

Tissue has no preferred orientation, so rotating a section must rotate its labels and change nothing
else. `~skexpert.EquivariantUNet` shares weights to make that exact for reflections and 90-degree
rotations. Here a synthetic section is segmented twice: as it is, and rotated.
"""

import matplotlib.pyplot as plt
import numpy as np

from skexpert import EquivariantUNet
from skexpert.datasets import make_sections

images, masks = make_sections(2, (128, 128), random_state=0)
test_images, test_masks = make_sections(1, (128, 128), random_state=1)

figure, rows = plt.subplots(2, 3, figsize=(9.6, 6.4), layout="constrained")
for axes, transformations in zip(rows, [None, "auto"], strict=True):
    model = EquivariantUNet(transformations, random_state=0).fit(images, masks)
    original, rotated = model.predict_proba([test_images[0], np.rot90(test_images[0])])
    original = original[..., 1]
    rotated_back = np.rot90(rotated[..., 1], -1)
    difference = np.abs(original - rotated_back)
    panels = {
        f"Original: F1 {model.score(test_images, test_masks):.2f}": original,
        "Rotated, and rotated back": rotated_back,
        f"Difference: up to {difference.max():.2f}": difference,
    }
    for ax, (title, panel) in zip(axes, panels.items(), strict=True):
        ax.imshow(panel, cmap="magma", vmin=0, vmax=1)
        ax.set(title=title, xticks=[], yticks=[])
    axes[0].set_ylabel(f"transformations={transformations!r}")
plt.show()
