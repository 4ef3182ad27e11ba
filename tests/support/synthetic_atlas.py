"""A small synthetic atlas: a textured ovoid of three regions."""

import numpy as np
import pandas as pd
from scipy import ndimage

STRUCTURES = pd.DataFrame(
    [
        (997, "root", "root", None),
        (8, "FR", "Front", 997),
        (614454277, "FRu", "Front, upper part", 8),
        (21, "FRl", "Front, lower part", 8),
        (512, "CB", "Cerebellum", 997),
    ],
    columns=["id", "acronym", "name", "parent_id"],
).astype({"parent_id": "Int64"})


def make_synthetic_atlas(shape=(40, 28, 34)):
    """Return a template and its annotation."""
    z, y, x = np.meshgrid(*(np.linspace(-1.25, 1.25, n) for n in shape), indexing="ij")
    inside = z**2 + (y**2 + x**2) * (1 + 0.4 * z) < 1
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), shape[0] / 25)
    template = ndimage.gaussian_filter(inside * (100 + 12 * texture / texture.std()), 0.6)
    annotation = inside * np.where(z > 0.3, 512, np.where(y < 0, 614454277, 21))
    return template.astype(np.float32), annotation.astype(np.uint32)
