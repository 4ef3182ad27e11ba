"""
Segmenting from masks
=====================

`~skexpert.ConvolutionalSegmenter` needs no settings. In these synthetic electron-microscopy
sections, organelles are as dark as membranes, so no threshold finds the membranes.
"""

import matplotlib.pyplot as plt

from skexpert import ConvolutionalSegmenter, plot
from skexpert.datasets import make_sections

images, masks = make_sections(4, random_state=0)
model = ConvolutionalSegmenter(random_state=0).fit(images, masks)

# %%
# Neighboring sections are nearly copies of each other, so test on another specimen.

test_images, test_masks = make_sections(1, random_state=1)
figure = plot.segmentation(test_images[0], test_masks[0], model.predict(test_images)[0])
score = model.score(test_images, test_masks)
figure.suptitle(f"A held-out synthetic section: mean F1 of the classes {score:.2f}")
plt.show()
