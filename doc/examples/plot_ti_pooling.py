"""
A rotation-invariant network
============================

`~skexpert.TIPoolingNet` keeps each feature's maximum over the rotated copies of an image. Trained
on scikit-learn's upright digits, it classifies rotated ones too. The cost is that a 6 resembles a
9, so list only transformations that preserve the class.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

from skexpert import TIPoolingNet, plot
from skexpert.transformations import Rotations

digits = load_digits()
X = np.pad(ndimage.zoom(digits.images, (1, 1.5, 1.5), order=1), [(0, 0), (1, 1), (1, 1)])
X_train, X_test = np.split(X, [1400])
y_train, y_test = np.split(digits.target, [1400])
angles = range(0, 181, 20)
rotated = np.stack(
    [ndimage.rotate(X_test, angle, (1, 2), reshape=False, order=1) for angle in angles]
)

figure, ax = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
for transformations in (None, Rotations(8)):
    net = TIPoolingNet(transformations, max_epochs=8, random_state=0).fit(X_train, y_train)
    scores = [net.score(images, y_test) for images in rotated]
    ax.plot(angles, scores, "o-", label=f"transformations={transformations}")
ax.set(xlabel="Rotation of the test digits, degrees", ylabel="Accuracy", ylim=(0, 1))
ax.legend()

# %%
# The copy with the largest logit for the predicted class is an image's *canonical pose*. One digit
# at ten angles maps to a few poses, which need not be upright.

plot.canonical_poses(net, rotated[:, y_test.tolist().index(7)])
plt.show()
