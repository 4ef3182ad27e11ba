"""
Features of the neighboring sections
====================================

`~skexpert.NeighborSectionFeatures` concatenates each pixel's features with those of the
corresponding pixels in the previous and next sections. Sections are seldom aligned, so optical flow
estimates the correspondence. In this synthetic stack, each section is displaced by a few pixels.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import LogisticRegression

from skexpert import NeighborSectionFeatures, PixelClassifier, PixelFeatures
from skexpert.datasets import make_sections


def make_misaligned_stack(seed):
    stack = np.stack(make_sections(6, (140, 140), drift=1.5, noise=2, random_state=seed), axis=-1)
    corners = np.random.default_rng(seed).integers(13, size=(6, 2))
    stack = np.stack([stack[z, y : y + 128, x : x + 128] for z, (y, x) in enumerate(corners)])
    return stack[..., 0], stack[..., 1]


train, train_labels = make_misaligned_stack(0)
test, test_labels = make_misaligned_stack(1)

# %%
# A stack is one sample, so it goes in a list.

bank = PixelFeatures(["gaussian", "hessian"], scales=[1, 2, 4], per_section=True)
feature_sets = {
    "One section": bank,
    "Neighbors, no flow": NeighborSectionFeatures(bank, flow=None),
    "Neighbors, DIS flow": NeighborSectionFeatures(bank, flow="dis"),
}
figure, axes = plt.subplots(1, 4, figsize=(11, 3.3), layout="constrained")
axes[0].imshow(test[2], cmap="gray")
axes[0].set_title("A section of\nanother stack")
for ax, (name, features) in zip(axes[1:], feature_sets.items(), strict=True):
    model = PixelClassifier(LogisticRegression(), features, max_samples=20_000, random_state=0)
    model.fit([train], [train_labels])
    ax.imshow(model.predict_proba([test])[0][2, ..., 1], cmap="magma", vmin=0, vmax=1)
    ax.set_title(f"{name}\nF1 {model.score([test], [test_labels]):.3f}")
plt.setp(axes, xticks=[], yticks=[])
plt.show()
