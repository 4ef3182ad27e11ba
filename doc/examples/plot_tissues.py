"""
Tumor tissues in MR scans
==========================

`~skexpert.TissueForestSegmenter` learns tissues from a few patients, whose scans may differ in
scale and bias field. These synthetic ones are far easier than real scans.
"""

import matplotlib.pyplot as plt

from skexpert import GMMPosteriorFeatures, TissueForestSegmenter, plot
from skexpert.datasets import make_tumours
from skexpert.tissues import tissue_volumes

scans, labels = make_tumours(5, random_state=0)
section = (labels[4] == 1).sum(axis=(1, 2)).argmax()

# %%
# The forest starts from `~skexpert.GMMPosteriorFeatures`: the channels, normalized, and each
# class's probability given one voxel's intensities. This patient was held out.

posteriors = GMMPosteriorFeatures(random_state=0).fit(scans[:4], labels[:4])
(features,) = posteriors.transform(scans[4:])
names = ["T1", "T1 with contrast", "T2", "FLAIR"]
names += ["0: healthy", "1: necrosis", "2: edema", "3: enhancing"]

figure, axes = plt.subplots(2, 4, figsize=(9, 5.6), layout="constrained")
for channel, (ax, name) in enumerate(zip(axes.flat, names, strict=True)):
    style = {"cmap": "gray"} if channel < 4 else {"cmap": "magma", "vmin": 0, "vmax": 1}
    ax.imshow(features[section, ..., channel], **style)
    ax.set(title=name, xticks=[], yticks=[])

# %%
# The forest adds spatial context. The volumes are in milliliters.

model = TissueForestSegmenter(8, random_state=0).fit(scans[:4], labels[:4])
(result,) = model.predict(scans[4:])
volumes = tissue_volumes([labels[4], result.data], spacing=scans[4].spacing, classes=[1, 2, 3])
print(volumes.set_axis(["True", "Predicted"]).round(1))

plot.segmentation(scans[4], labels[4], result, section=section, channel=3)
plt.show()
