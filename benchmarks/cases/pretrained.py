"""Pretrained features, beside the same backbone called directly."""

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import skexpert

from . import inputs
from .case import Case, make_estimator_method, make_function_method
from .learners import ACCURACY
from .objects import HOG
from .transformers import make_transformer_method

#: The width of one token of DINOv2, in pixels.
PATCH_SIZE = 14
#: The side to which an image is resized for pooled features, in pixels.
POOLED_SIZE = 112


def compute_timm_features(section: NDArray) -> NDArray:
    """Return the interpolated DINOv2-S tokens of an entire gray image."""
    import timm
    import torch
    from torch.nn import functional

    name = "vit_small_patch14_reg4_dinov2.lvd142m"
    network = timm.create_model(name, pretrained=True, dynamic_img_size=True).eval()
    standardized = np.float32((section - section.mean()) / section.std())
    batch = torch.tensor(standardized).expand(1, 3, -1, -1)
    size = [max(round(length / PATCH_SIZE), 1) * PATCH_SIZE for length in section.shape]
    with torch.inference_mode():
        resized = functional.interpolate(batch, size, mode="bilinear")
        (tokens,) = network.forward_intermediates(resized, 1, norm=True, intermediates_only=True)
        features = functional.interpolate(tokens, section.shape, mode="bilinear")
    return features[0].permute(1, 2, 0).numpy()


def make_small_section(scale: float, seed: int) -> inputs.CaseData:
    """One section of 128 x 128."""
    return inputs.make_section(scale / 4, seed)


_METHOD = make_transformer_method("`PretrainedFeatures`", lambda: skexpert.PretrainedFeatures())

CASES = [
    Case(
        make_small_section,
        _METHOD._replace(imports=("timm",)),
        make_function_method("timm", compute_timm_features)._replace(imports=("timm",)),
    )
]
PIPELINES = [
    Case(
        inputs.make_scenes,
        make_estimator_method(
            f"`PretrainedFeatures`, `size={POOLED_SIZE}`, then `LogisticRegression`",
            lambda: make_pipeline(
                skexpert.PretrainedFeatures(pooling="mean", size=POOLED_SIZE), LogisticRegression()
            ),
        )._replace(imports=("timm",)),
        HOG,
        ACCURACY,
    )
]
