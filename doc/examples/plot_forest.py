"""
Few labels, and a known invariance
==================================

A `~skexpert.ConvolutionalForestClassifier` that is told that shifts do not matter need not learn it
from examples. Here scikit-learn's handwritten digits are shifted by up to two pixels each way, and
only a few of each are labeled.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

from skexpert import ConvolutionalForestClassifier
from skexpert.transformations import Shifts

digits = load_digits()
padded = np.pad(digits.images, [(0, 0), (2, 2), (2, 2)])
shifts = np.random.default_rng(0).integers(-2, 3, (len(padded), 2))
X = np.stack([np.roll(x, shift, (0, 1)).ravel() for x, shift in zip(padded, shifts, strict=True)])
y = digits.target

# %%
# With ``patch_shape``, it takes the same table as any other classifier.

forest = {"n_estimators": 10, "patch_shape": (12, 12), "random_state": 0}
models = {
    "Convolutional forest, Shifts(2)": ConvolutionalForestClassifier(
        transformations=Shifts(2), **forest
    ),
    "Convolutional forest": ConvolutionalForestClassifier(**forest),
    "scikit-learn's random forest": RandomForestClassifier(random_state=0),
}
sample_counts = [3, 6, 12]
splits = [
    train_test_split(X, y, train_size=10 * n, stratify=y, random_state=0) for n in sample_counts
]

figure, ax = plt.subplots(figsize=(6.5, 4), layout="constrained")
for name, model in models.items():
    scores = [
        model.fit(X_train, y_train).score(X_test, y_test)
        for X_train, X_test, y_train, y_test in splits
    ]
    ax.plot(sample_counts, scores, "o-", label=name)
ax.set(xlabel="Labeled images per digit", ylabel="Test accuracy", xticks=sample_counts, ylim=(0, 1))
ax.legend(loc="center right")
plt.show()
