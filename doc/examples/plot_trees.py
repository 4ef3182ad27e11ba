"""
Trees of learned kernels
========================

Each split of a `~skexpert.ConvolutionalDecisionTreeClassifier` or a
`~skexpert.TIConvolutionalJungle` is a kernel, whose response is max-pooled over the
transformations. So a few kernels can distinguish these synthetic strokes at any angle.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage

from skexpert import ConvolutionalDecisionTreeClassifier, TIConvolutionalJungle, plot
from skexpert.transformations import Rotations

rng = np.random.default_rng(0)
shapes = np.zeros((3, 15, 15))
shapes[:, 7, 7:14] = shapes[0, 7, 1:7] = shapes[1, 1:7, 7] = shapes[2, 1:14, 7] = 2
shapes = ndimage.gaussian_filter(shapes, (0, 0.8, 0.8))
names = np.array(["line", "corner", "junction"])
classes = np.arange(2000) % 3
X = np.stack([ndimage.rotate(shapes[c], rng.uniform(0, 360), reshape=False) for c in classes])
X, y = X + rng.normal(0, 0.3, X.shape), names[classes]

figure, axes = plt.subplots(1, 9, figsize=(10, 1.5), layout="constrained")
for ax, patch, name in zip(axes, X, y, strict=False):
    ax.imshow(patch, cmap="gray")
    ax.set(title=name, xticks=[], yticks=[])

# %%
# Without the rotations, 300 patches are too few to show each shape at each angle. ``smoothness``
# keeps the kernels from overfitting the noise.

for learner in (ConvolutionalDecisionTreeClassifier, TIConvolutionalJungle):
    for transformations in (None, Rotations(24)):
        model = learner(transformations, smoothness=300, random_state=0).fit(X[:300], y[:300])
        print(
            f"{learner.__name__}({transformations}): "
            f"accuracy {model.score(X[300:], y[300:]):.2f}, {len(model.kernels_)} kernels"
        )

# %%
# These are the last jungle's kernels. Each is evaluated at all 24 angles.

plot.kernels(model)
plt.show()
