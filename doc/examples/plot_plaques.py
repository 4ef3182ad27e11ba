"""
Counting plaques without labels
===============================

`~skexpert.PlaqueDetector` needs only the voxel size and the plaques' mean volume. This synthetic
brain has shading, stripes, bright vessels and a bright edge, none of which must be counted.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt

from skexpert import PlaqueDetector, plot
from skexpert.datasets import make_plaques

volume, truth, planted = make_plaques(random_state=0)
detector = PlaqueDetector(plaque_volume=6.5e-5).fit([volume])
table, (labels,) = detector.measure([volume], return_labels=True)

print(f"Planted {len(planted)}, found {len(table)}; F1 {detector.score([volume], [truth]):.2f}")
print(table[["z", "y", "x", "radius"]].head(3).round(1))

# %%
# The threshold is the one at which the plaques' mean volume meets the prior, to within the
# standard error of that mean.

plot.tuning(detector)

# %%
# A prior that is met proves nothing else, so look at the result.

plot.plaques(volume, labels, table)
plt.show()
