"""
Segmenting from scribbles
=========================

`~skexpert.ConvolutionalSegmenter` also learns from a few strokes. The background needs strokes of
its own, and ``unlabeled=0`` declares that 0 is not a class. The strokes on scikit-image's
coins are synthetic, and all lie in the left half.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage import data, draw, morphology

from skexpert import ConvolutionalSegmenter, plot

image = data.coins()
strokes = {
    1: [(5, 72, 295, 75), *[(row, 5, row, 180) for row in (8, 88, 160, 295)]],
    2: [(55, 26, 55, 63), (107, 102, 142, 102), (197, 138, 197, 170), (243, 45, 283, 45)],
}
scribbles = np.zeros(image.shape, np.uint8)
for label, lines in strokes.items():
    for endpoints in lines:
        scribbles[draw.line(*endpoints)] = label
scribbles = morphology.dilation(scribbles, morphology.disk(1))

model = ConvolutionalSegmenter(unlabeled=0, random_state=0).fit([image], [scribbles])
plot.segmentation(image, scribbles, model.predict([image])[0], unlabeled=0)
plt.show()
