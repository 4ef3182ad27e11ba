"""
Choosing a graph cut's smoothness
=================================

`~skexpert.GraphCutSegmenter` trades each pixel's probability against the length of the boundary.
Too little smoothness leaves specks, and too much cuts off thin parts, so cross-validate it. The
images are scikit-image's horse silhouette under synthetic noise.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage import data
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from skexpert import GraphCutSegmenter, PixelClassifier

masks = np.stack([~data.horse()[::2, ::2]] * 4)
images = masks + np.random.default_rng(0).normal(0, 0.5, masks.shape)

# %%
# The classifier learns from the first image, and is frozen. The next two choose the smoothness.
# By default a cut is cheaper along the image's edges. Here those are mostly noise, so a large
# ``sigma`` makes it cost the same everywhere.

classifier = PixelClassifier(LogisticRegression(), random_state=0).fit(images[:1], masks[:1])
model = GraphCutSegmenter(FrozenEstimator(classifier), sigma=10)
search = GridSearchCV(model, {"smoothness": [0, 0.5, 1, 2, 4, 6]}, cv=2, error_score="raise")
search.fit(images[1:3], masks[1:3])
print(search.best_params_)

# %%
# The last image is held out from both.

figure, axes = plt.subplots(1, 4, figsize=(11, 2.6), layout="constrained")
axes[0].imshow(images[3], cmap="gray")
axes[0].set_title("Image")
for ax, smoothness in zip(axes[1:], [0, search.best_params_["smoothness"], 6], strict=True):
    model.set_params(smoothness=smoothness).fit(images[:1], masks[:1])
    ax.imshow(model.predict(images[3:])[0], cmap="gray")
    ax.set_title(f"smoothness={smoothness}: F1 {model.score(images[3:], masks[3:]):.2f}")
plt.setp(axes, xticks=[], yticks=[])
plt.show()
