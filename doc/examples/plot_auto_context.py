"""
Auto-context
============

`~skexpert.AutoContextSegmenter` chains copies of a segmenter. Each stage also receives the
previous stage's probabilities, filtered like the image, so it can learn to close gaps in membranes
and to remove isolated false positives. The sections are synthetic.
"""

import matplotlib.pyplot as plt
from sklearn.ensemble import HistGradientBoostingClassifier

from skexpert import AutoContextSegmenter, PixelClassifier, PixelFeatures
from skexpert.datasets import make_sections

images, masks = make_sections(6, (160, 160), random_state=0)
stage = PixelClassifier(
    HistGradientBoostingClassifier(max_iter=30, learning_rate=0.3, max_leaf_nodes=15),
    PixelFeatures(["gaussian", "hessian"], scales=[1, 3]),
    max_samples=40_000,
)

figure, axes = plt.subplots(1, 4, figsize=(11, 3.1), layout="constrained")
axes[0].imshow(images[5], cmap="gray")
axes[0].set_title("Held-out image")
axes[1].imshow(masks[5], cmap="magma")
axes[1].set_title("Ground truth")
for ax, n_stages in zip(axes[2:], [1, 3], strict=True):
    model = AutoContextSegmenter(stage, n_stages, random_state=0).fit(images[:4], masks[:4])
    ax.imshow(model.predict_proba(images[5:])[0, ..., 1], cmap="magma", vmin=0, vmax=1)
    ax.set_title(f"n_stages={n_stages}: F1 {model.score(images[5:], masks[5:]):.3f}")
plt.setp(axes, xticks=[], yticks=[])
plt.show()
