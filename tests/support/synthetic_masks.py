"""Synthetic images with masks, and sparse labels derived from the masks."""

import numpy as np
from scipy import ndimage


def make_blob_image(shape, foreground_fraction=0.3, noise=1.0, seed=0, size=3):
    """Return a synthetic noisy image of smooth blobs, and its mask."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=shape), size)
    mask = (field > np.quantile(field, 1 - foreground_fraction)).astype(np.uint8)
    return mask + noise * rng.normal(size=shape), mask


def make_blob_dataset(n_samples, shape, **options):
    """Return stacked images and masks of `make_blob_image`, with the seeds 0, 1, ..."""
    samples = [make_blob_image(shape, seed=seed, **options) for seed in range(n_samples)]
    images, masks = zip(*samples, strict=True)
    return np.array(images), np.array(masks)


def make_scribbles(mask):
    """Label the eroded classes of ``mask`` as 1 and 2 in every 12th row, and the rest as 0."""
    lines = np.zeros(mask.shape, bool)
    lines[..., ::12, :] = True
    interiors = [ndimage.binary_erosion(mask == k) & lines for k in (0, 1)]
    return (interiors[0] + 2 * interiors[1]).astype(np.uint8)


def subsample_labels(mask, fraction):
    """Keep a random ``fraction`` of the labels in ``mask``, and set the others to -1."""
    return np.where(np.random.default_rng(0).random(mask.shape) < fraction, mask.astype(int), -1)
