"""
Objects from whole-image labels
===============================

`~skexpert.ConstellationClassifier` is told only which images show the object. In these synthetic
ones, the object and the clutter are made of the same six marks, so only their arrangement differs.
"""

import matplotlib.pyplot as plt

from skexpert import ConstellationClassifier, plot
from skexpert.datasets import make_objects

X, y = make_objects(80, random_state=0)  # 0 is clutter alone
model = ConstellationClassifier(n_parts=6, n_init=2, random_state=0).fit(X[:40], y[:40])
print(f"Accuracy on 40 other images: {model.score(X[40:], y[40:]):.2f}")

# %%
# Above each image is its log likelihood ratio. It is negative where clutter explains the image
# better, as in the last two. Dotted parts count as occluded.

plot.constellation(model, X[[41, 43, 45, 47, 40, 42]])
plt.show()
