"""
Registering a brain to an atlas
===============================

`~skexpert.AtlasRegistration` finds the atlas region of every point in a brain, in whichever
orientation it was imaged. The synthetic atlas here has four regions of different brightness.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage

from skexpert import AtlasRegistration, plot

rng = np.random.default_rng(0)
shape = (64, 44, 52)
z, y, x = np.meshgrid(*(np.linspace(-1.25, 1.25, n) for n in shape), indexing="ij")
radius = np.sqrt(z**2 + (y**2 + x**2) * (1 + 0.4 * z).clip(0.5))
annotation = np.select([radius > 1, radius > 0.75, z > 0.25, y < 0], [0, 1, 2, 3], 4)
texture = ndimage.gaussian_filter(rng.normal(size=shape), 2)
template = np.choose(annotation, [0, 90, 130, 60, 105]) * (1 + 0.08 * texture / texture.std())

# %%
# The "brain" is the template, deformed, rotated by 90 degrees, shaded and noisy. Its true regions
# are transformed likewise.

displacement = ndimage.gaussian_filter(rng.normal(size=(3, *shape)), (0, 8, 8, 8))
points = np.indices(shape) + 1.5 * displacement / displacement.std()
brain = np.rot90(ndimage.map_coordinates(template, points, order=1) * (1 + 0.3 * x), axes=(0, 1))
brain = brain + rng.normal(0, 4, brain.shape)
truth = np.rot90(ndimage.map_coordinates(annotation, points, order=0), axes=(0, 1))

for deformable in (False, True):
    atlas = AtlasRegistration(template, annotation, deformable=deformable, grid_size=48)
    (alignment,) = atlas.fit([brain]).register([brain])
    accuracy = (alignment.regions() == truth)[truth > 0].mean()
    print(f"deformable={deformable}: {accuracy:.0%} of the brain's voxels get their true region")

plot.alignment(brain, alignment)
plt.show()
