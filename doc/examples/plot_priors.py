"""
Tuning without labels
=====================

DBSCAN's ``eps`` is hard to guess, but you may know that about a tenth of your points are noise.
`~skexpert.PriorFeedbackTuner` searches the parameter until the result meets that
`~skexpert.Prior`. The points are synthetic.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_moons

from skexpert import Prior, PriorFeedbackTuner, plot
from skexpert.priors import foreground_fraction

moons, _ = make_moons(540, noise=0.06, random_state=0)
noise = np.random.default_rng(0).uniform((-2, -1.5), (3, 2), (60, 2))
X = np.concatenate([moons, noise])

prior = Prior("eps", (0.01, 2), foreground_fraction, 0.9)
tuner = PriorFeedbackTuner(DBSCAN(min_samples=10), [prior]).fit(X)
plot.tuning(tuner)

# %%
# Noise is gray.

figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
results = {"Default": DBSCAN(min_samples=10).fit(X), "Tuned": tuner.best_estimator_}
for ax, (name, model) in zip(axes, results.items(), strict=True):
    ax.scatter(*X.T, s=10, c=[f"C{label}" if label >= 0 else "0.7" for label in model.labels_])
    ax.set(title=f"{name}: eps={model.eps:.2f}", xticks=[], yticks=[])
plt.show()
