"""
Separating touching nuclei
==========================

A mask cannot count objects that touch. `~skexpert.InstanceSegmenter` learns from one id per object,
here in a single synthetic image.
"""

import matplotlib.pyplot as plt
from scipy import ndimage

from skexpert import InstanceSegmenter, plot
from skexpert.datasets import make_nuclei

image, ids, _ = make_nuclei((192, 192), density=0.45, random_state=0)
model = InstanceSegmenter(effort=0.3, random_state=0).fit([image], [ids])

# %%
# Even the true mask of a new image has far fewer connected regions than nuclei.

test_image, test_ids, _ = make_nuclei((160, 160), density=0.45, random_state=1)
(predicted,) = model.predict([test_image])
_, region_count = ndimage.label(test_ids)
figure = plot.objects(test_image, test_ids, predicted)
figure.suptitle(
    f"{test_ids.max()} synthetic nuclei in {region_count} regions: {predicted.max()} predicted"
)
plt.show()
