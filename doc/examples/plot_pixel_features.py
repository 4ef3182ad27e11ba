"""
Any classifier as a segmenter
=============================

`~skexpert.PixelClassifier` makes a segmenter of a scikit-learn classifier, and
`~skexpert.PixelFeatures` computes its input features. Here one image combines three of
scikit-image's textures. Their intensities overlap, so intensity alone does not separate them.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import numpy as np
from skimage import data
from sklearn.ensemble import RandomForestClassifier

from skexpert import PixelClassifier, PixelFeatures, plot

textures = np.stack([data.brick(), data.grass(), data.gravel()])[:, :384, :384]
y, x = np.mgrid[-192:192, -192:192]
truth = 1 + ((np.arctan2(y, x) + np.hypot(y, x) / 130) * 3 / (2 * np.pi) % 3).astype(int)
image = np.choose(truth - 1, textures)

# %%
# Each filter is computed at each scale, and has a name.

bank = PixelFeatures(["gaussian", "hessian", "variance", "gabor"], scales=[1, 3, 12])
(features,) = bank.fit_transform([image])
names = bank.get_feature_names_out().tolist()

plotted_names = ["gaussian_3", "hessian_1_eigenvalue1", "variance_12", "gabor_3_0deg"]
figure, axes = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
for ax, name in zip(axes, plotted_names, strict=True):
    ax.imshow(features[..., names.index(name)], cmap="magma")
    ax.set(title=name, xticks=[], yticks=[])

# %%
# Only a few lines are labeled. The rest of the label image is 0, so set ``unlabeled=0``.

scribbles = np.where(np.isin(y // 3, [-48, -16, 16, 48]), truth, 0)
for name, transformer in [("Intensity alone", None), ("With the filters", bank)]:
    model = PixelClassifier(RandomForestClassifier(20), transformer, unlabeled=0, random_state=0)
    model.fit([image], [scribbles])
    print(f"{name}: F1 {model.score([image], [np.where(scribbles, 0, truth)]):.2f} off the lines")

plot.segmentation(image, scribbles, model.predict([image])[0], unlabeled=0)
plt.show()
