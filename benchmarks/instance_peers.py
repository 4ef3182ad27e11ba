"""The 2-D instance segmentation methods that a user would train on a CPU instead of skexpert.

Each ``fit_*`` takes images, their object ids and a seed, and returns a function from images to ids.
"""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import peers
from numpy.typing import NDArray
from protocols import LabelPredictor, encode_boundaries
from scipy import ndimage
from skimage.segmentation import watershed

TRAINING_SECONDS = 120
#: The core count at which those seconds are converted to CPU time.
CORE_COUNT = 2
MIN_SEED_PIXELS = 5
CELLPOSE_LEARNING_RATE = 5e-3
#: Small batches of small crops give Cellpose ten times the steps of its defaults in that time.
CELLPOSE_BATCH_SIZE = 2
CELLPOSE_CROP_PIXELS = 128
WARMUP_FRACTION = 0.05


class TimeBudgetError(Exception):
    """Ends a training loop that has no time limit of its own."""


def label_by_watershed(probabilities: NDArray) -> NDArray:
    """Grow the interiors through the boundaries, given the classes of `encode_boundaries`."""
    classes = probabilities.argmax(axis=-1)
    seeds, _ = ndimage.label(classes == 1)
    seeds[(np.bincount(seeds.ravel()) < MIN_SEED_PIXELS)[seeds]] = 0
    return watershed(-probabilities[..., 1], seeds, mask=classes > 0).astype(np.uint32)


def fit_unet_watershed(
    images: Sequence[NDArray],
    labels: Sequence[NDArray],
    seed: int,
    seconds: float = TRAINING_SECONDS,
) -> LabelPredictor:
    """Train the U-Net of peers.py on background, interiors and boundaries."""
    predict = peers.fit_unet(images, [encode_boundaries(ids) for ids in labels], seed, seconds)
    return lambda test_images: [label_by_watershed(item) for item in predict(test_images)]


def fit_cellpose(images: Sequence[NDArray], labels: Sequence[NDArray], seed: int) -> LabelPredictor:
    """Train Cellpose 3's network from scratch for a fixed CPU time, after it computes its flows."""
    import torch
    from cellpose import models, train
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    torch.manual_seed(seed)
    model = models.CellposeModel(pretrained_model=False, model_type=None)
    model.net.mkldnn = model.mkldnn = False  # That layout supports only inference.
    start_times = []

    def schedule_step(optimizer: Any, *_: Any) -> None:
        start_times.append(time.process_time())
        progress = (start_times[-1] - start_times[0]) / (CORE_COUNT * TRAINING_SECONDS)
        if progress >= 1:
            raise TimeBudgetError
        factor = min(progress / WARMUP_FRACTION, 1 - progress)
        optimizer.param_groups[0]["lr"] = CELLPOSE_LEARNING_RATE * factor

    with (
        register_optimizer_step_pre_hook(schedule_step),
        tempfile.TemporaryDirectory() as directory,
        contextlib.suppress(TimeBudgetError),
    ):
        train.train_seg(
            model.net,
            list(images),
            [ids.astype(np.int32) for ids in labels],
            channels=[0, 0],
            batch_size=CELLPOSE_BATCH_SIZE,
            bsize=CELLPOSE_CROP_PIXELS,
            rescale=False,
            scale_range=0.5,
            min_train_masks=1,
            save_path=directory,
        )
    options = {"channels": [0, 0], "diameter": model.diam_mean}  # This diameter resizes nothing.
    return lambda test_images: [
        model.eval(image, **options)[0].astype(np.uint32) for image in test_images
    ]
