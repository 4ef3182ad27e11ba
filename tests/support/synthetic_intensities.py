"""Synthetic images whose classes differ in intensity."""

import numpy as np
from scipy import ndimage


def make_nuclei(seed, object_count, size=128, exposure=1):
    """Return a uint16 image (background 200, nuclei about 600, Poisson noise) and its mask."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:size, :size]
    signal = np.zeros((size, size))
    for row, column in rng.uniform(7, size - 7, (object_count, 2)):
        is_inside = np.hypot(rows - row, columns - column) < rng.uniform(5.5, 8.5)
        signal[is_inside] = rng.uniform(280, 520)
    lighting = ndimage.gaussian_filter(rng.normal(size=(size, size)), 8)
    photons = 200 + 10 * lighting / lighting.std() + ndimage.gaussian_filter(signal, 1)
    return rng.poisson(exposure * photons).astype(np.uint16), (signal > 0).astype(np.uint8)


def make_intensity_classes(seed, class_count, size=128, region_count=60):
    """Return a uint8 Voronoi mosaic whose classes are 10 noise deviations apart, and its labels."""
    rng = np.random.default_rng(seed)
    centers = rng.uniform(0, size, (region_count, 2))
    offsets = np.moveaxis(np.mgrid[:size, :size], 0, -1)[:, :, np.newaxis] - centers
    labels = np.linalg.norm(offsets, axis=-1).argmin(axis=-1) % class_count
    step = 200 / (class_count - 1)
    image = 25 + step * labels + rng.normal(0, step / 10, labels.shape)
    return image.clip(0, 255).astype(np.uint8), labels
