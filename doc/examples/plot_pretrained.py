"""
Pretrained features
===================

`~skexpert.PretrainedFeatures` describes each pixel by DINOv2, a network that was trained on
photographs without labels. It needs the extra ``pretrained``, and downloads 88 MB on first use.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage import data
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import minmax_scale

from skexpert import PixelClassifier, PretrainedFeatures, plot

textures = np.stack([data.brick(), data.grass(), data.gravel()])[:, :224, :224]
y, x = np.mgrid[-112:112, -112:112]
truth = 1 + ((np.arctan2(y, x) + np.hypot(y, x) / 130) * 3 / (2 * np.pi) % 3).astype(int)
image = np.choose(truth - 1, textures)

# %%
# The first three principal components of the 384 features, shown as colors, follow the textures.

(features,) = PretrainedFeatures().fit_transform([image])
rows = np.reshape(features, (-1, features.n_channels))
colors = minmax_scale(PCA(3, random_state=0).fit(rows[::50]).transform(rows))

figure, axes = plt.subplots(1, 2, figsize=(7, 3.6), layout="constrained")
axes[0].imshow(image, cmap="gray")
axes[1].imshow(colors.reshape(*image.shape, 3).clip(0, 1))
for ax, title in zip(axes, ["Image", "Principal components"], strict=True):
    ax.set(title=title, xticks=[], yticks=[])

# %%
# A linear classifier learns them from two labeled lines.

scribbles = np.where(np.isin(y // 2, [-25, 25]), truth, 0)
model = PixelClassifier(LogisticRegression(), PretrainedFeatures(), unlabeled=0, random_state=0)
model.fit([image], [scribbles])
print(f"F1 {model.score([image], [np.where(scribbles, 0, truth)]):.2f} off the lines")

plot.segmentation(image, scribbles, model.predict([image])[0], unlabeled=0)
plt.show()
