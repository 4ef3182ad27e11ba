"""
From membranes to cells
=======================

One gap in a membrane merges two cells. `~skexpert.MembraneCleaner` closes gaps and removes blobs
before `~skexpert.segmentation.label_cells` numbers the cells. The sections are synthetic, and the
classifier is weak on purpose. With one id per cell to learn from, use
`~skexpert.InstanceSegmenter`.
"""

import matplotlib.pyplot as plt
from skimage.color import label2rgb
from skimage.segmentation import mark_boundaries
from sklearn.linear_model import LogisticRegression

from skexpert import MembraneCleaner, PixelClassifier, PixelFeatures, metrics
from skexpert.datasets import make_sections
from skexpert.segmentation import label_cells

images, masks = make_sections(5, (160, 160), drift=2, random_state=0)
model = PixelClassifier(LogisticRegression(), PixelFeatures(), random_state=0)
model.fit(images[:3], masks[:3])

predicted = model.predict_proba(images[4:])[0, ..., 1]
(cleaned,) = MembraneCleaner().fit_transform([predicted])

# %%
# `~skexpert.metrics.v_rand` measures whether pixels in the same true cell are in the same predicted
# one, and the reverse.

maps = {"Truth": masks[4], "Predicted": predicted, "Cleaned": cleaned.data}
figure, axes = plt.subplots(2, 3, figsize=(9, 6.4), layout="constrained")
for (upper, lower), (name, membranes) in zip(axes.T, maps.items(), strict=True):
    cells = label_cells(membranes)
    upper.imshow(membranes, cmap="magma", vmin=0, vmax=1)
    upper.set_title(name)
    colored = label2rgb(cells, images[4], colors=plt.get_cmap("tab20").colors, alpha=0.5)
    lower.imshow(mark_boundaries(colored, cells, color=(0, 0, 0)))
    v_rand = metrics.v_rand(masks[4], membranes > 0.5)
    lower.set_title(f"{cells.max()} cells, V_rand {v_rand:.2f}")
plt.setp(axes, xticks=[], yticks=[])
plt.show()
