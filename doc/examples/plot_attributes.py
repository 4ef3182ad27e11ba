"""
Ranking, and a class without images
===================================

`~skexpert.RelativeAttributeRanker` learns how striped and how ribbed a fabric is from an ordering
of classes, on `~skexpert.GistFeatures`. `~skexpert.RelativeZeroShotClassifier` then recognizes
plaid from a description alone. The fabrics are synthetic.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import numpy as np

from skexpert import GistFeatures, RelativeAttributeRanker, RelativeZeroShotClassifier

rng, wave = np.random.default_rng(0), np.sin(np.arange(64) * 0.7)
kinds = {"felt": (0, 0), "cord": (0, 1), "chintz": (0.5, 0), "ticking": (1, 0), "plaid": (1, 1)}


def make_fabric(kind):
    across, down = np.multiply(kinds[kind], rng.uniform(0.8, 1.2, 2))
    return across * wave + down * wave[:, np.newaxis] + rng.normal(size=(64, 64))


figure, axes = plt.subplots(1, 5, figsize=(10, 2.3), layout="constrained")
for ax, kind in zip(axes, kinds, strict=True):
    ax.imshow(make_fabric(kind), cmap="gray", vmin=-3, vmax=3)
    ax.set(title=kind, xticks=[], yticks=[])

# %%
# A higher rank means more, and equal ranks mean similar. There is no plaid to train on.

y, y_test = np.array(list(kinds)[:4] * 15), np.array(list(kinds) * 15)
gist = GistFeatures(size=64, grid=2)
X = gist.fit_transform([make_fabric(kind) for kind in y])
X_test = gist.transform([make_fabric(kind) for kind in y_test])

orderings = {
    "striped": {"felt": 1, "cord": 1, "chintz": 2, "ticking": 3},
    "ribbed": {"felt": 1, "cord": 2, "chintz": 1, "ticking": 1},
}
ranker = RelativeAttributeRanker(orderings).fit(X, y)
print("A new chintz is", ranker.describe(X_test[2:3])[0])

# %%
# Two statements rank plaid relative to the known classes.

statements = [("plaid", "as", "striped", "ticking"), ("plaid", "as", "ribbed", "cord")]
predicted = RelativeZeroShotClassifier(ranker, statements).fit(X, y).predict(X_test)

figure, ax = plt.subplots(figsize=(6.5, 4.5), layout="constrained")
for kind in kinds:
    accuracy = (predicted[y_test == kind] == kind).mean()
    ax.scatter(*ranker.transform(X_test[y_test == kind]).T, label=f"{kind}: {accuracy:.0%} correct")
ax.set(xlabel="How striped", ylabel="How ribbed", title="New images")
figure.legend(loc="outside right center")
plt.show()
