"""
Counting, measuring and classifying objects
===========================================

`~skexpert.objects.label_objects` turns a segmenter's mask into objects, and
`~skexpert.objects.measure_objects` gives a table that any scikit-learn classifier takes. The nuclei
are synthetic, and of two kinds: round, or elongated and brighter.
"""

import matplotlib.pyplot as plt
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skexpert import PixelClassifier, PixelFeatures, metrics, plot
from skexpert.datasets import make_nuclei
from skexpert.objects import label_objects, measure_objects

FEATURES = ["area", "eccentricity", "perimeter", "intensity_mean", "intensity_std"]

train_image, train_labels, train_kinds = make_nuclei((256, 256), density=0.4, random_state=0)
image, truth, kinds = make_nuclei((256, 256), density=0.4, random_state=1)

segmenter = PixelClassifier(LogisticRegression(), PixelFeatures("gaussian", 2), random_state=0)
segmenter.fit([train_image], [train_labels > 0])
(mask,) = segmenter.predict([image])
labels = label_objects(mask, split=True, min_size=20)

plot.objects(image, truth, labels)

# %%
# Each row of the table is a sample for the classifier. Objects at the border are cut off, so their
# shape is left out. `~skexpert.metrics.match_objects` gives the true kind of each predicted object.

train_table = measure_objects(train_labels, train_image).query("not touches_border")
classifier = make_pipeline(StandardScaler(), LogisticRegression())
classifier.fit(train_table[FEATURES], train_kinds[train_table["label"] - 1])

table = measure_objects(labels, image).query("not touches_border").set_index("label")
table["kind"] = classifier.predict(table[FEATURES])
matches = metrics.match_objects(truth, labels)
true_kinds = dict(zip(matches.predicted_ids, kinds[matches.true_ids - 1], strict=True))
accuracy = (table["kind"] == table.index.map(true_kinds)).mean()

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4.4), layout="constrained")
left.imshow(image, cmap="gray")
for kind, rows in table.groupby("kind"):
    left.scatter(rows["centroid-1"], rows["centroid-0"], s=12)
    right.scatter(rows["eccentricity"], rows["intensity_mean"], label=["Round", "Elongated"][kind])
left.set_axis_off()
right.set(xlabel="Eccentricity", ylabel="Mean intensity")
right.legend(title="Predicted kind")
figure.suptitle(f"{accuracy:.0%} of {len(table)} objects have the right kind")
plt.show()
