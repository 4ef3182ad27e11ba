"""The networks' sizes and hyperparameters for scribbles."""

import math
from collections.abc import Sequence
from itertools import cycle, islice

from numpy.typing import NDArray

from ._training_config import (
    MIN_STEP_COUNT,
    SizeRequest,
    TrainingConfig,
    compute_min_width,
    interpolate_budget,
    limit_patch_size,
    list_widths,
)

#: Numbers of scribbled pixels, and their budgets in multiply-adds. The first is 20 short strokes.
_BUDGETS = ((2.5e3, 3.2e11), (7e3, 8e11), (6e4, 2.8e12))
#: The network gets a fourth level from this budget on.
_MIN_DEEP_BUDGET = 1.8e12
#: The patch size of a network of 1, 2, 3, ... levels. In a smaller periodic patch it would confuse
#: distant pixels with near ones.
_PATCH_SIZES = (16, 24, 40, 64, 128, 256)
#: The fraction of the budget for the student. The teachers share the rest.
_STUDENT_BUDGET_FRACTION = 0.33
#: The further fraction for learning misclassified strokes.
_REFINEMENT_BUDGET_FRACTION = 0.22
#: The budget per pair of teachers. More teachers gain more than longer training.
_TEACHER_PAIR_BUDGET = 3.4e11
#: The range of the logarithm of the scale factor. A few strokes cover few of the objects' sizes.
_WIDE_LOG_SCALE_RANGE = 0.6
#: Gives shading its full strength at the default ``intensity_jitter``.
_SHADING_FACTOR = 2
#: Scales the pair terms of a network that is to keep thin structures or hard strokes.
_WEAK_PAIR_FACTOR = 0.3


def choose_scribble_config(
    class_counts: NDArray,
    block_shapes: Sequence[Sequence[int]],
    n_channels: int,
    request: SizeRequest,
) -> TrainingConfig:
    """Return the final network's architecture with the budget of all networks.

    The arguments are those of `choose_mask_config`.
    """
    budget = request.effort * compute_scribble_budget(class_counts.sum())
    n_levels = request.n_levels or (3 if budget < _MIN_DEEP_BUDGET else 4)
    signal_count = max(n_channels, len(class_counts))
    width = request.width or compute_min_width(signal_count, max_narrow_signal_count=3)
    return TrainingConfig(
        list_widths(width, n_levels),
        limit_patch_size(_PATCH_SIZES[n_levels - 1], n_levels, block_shapes),
        budget,
        learning_rate=0.03,
        weight_decay=1.5 * math.sqrt(request.effort),
        augmentation_strength=0.6,
        anneal_augmentation=True,
        intensity_jitter=0.5,
        min_step_count=MIN_STEP_COUNT * min(request.effort, 1),
        noise_std=0.1,
        replay_fraction=0.4,
        score_smoothness=0.1,
        potts_weight=1,
        has_periodic_patches=True,
    )


def compute_scribble_budget(pixel_count: float) -> float:
    """Return the multiply-adds for learning ``pixel_count`` scribbled pixels at effort 1."""
    return interpolate_budget(pixel_count, _BUDGETS)


def configure_teachers(config: TrainingConfig) -> list[TrainingConfig]:
    """Return teachers that make different errors: with and without shading or strong pair terms."""
    budget = config.multiply_add_budget
    pair_count = max(round(budget / _TEACHER_PAIR_BUDGET), 1) if budget < _MIN_DEEP_BUDGET else 1
    plain = config._replace(
        multiply_add_budget=(1 - _STUDENT_BUDGET_FRACTION) * budget / (2 * pair_count),
        augmentation_strength=1,
        anneal_augmentation=False,
        log_scale_range=_WIDE_LOG_SCALE_RANGE,
        replay_fraction=0,
        black_levels=None,  # Teachers predict only the training images.
    )
    shaded = plain._replace(shading_factor=_SHADING_FACTOR)
    weak_pair = [_scale_pair_terms(teacher, _WEAK_PAIR_FACTOR) for teacher in (plain, shaded)]
    return list(islice(cycle([plain, shaded, *weak_pair]), 2 * pair_count))


def configure_student(config: TrainingConfig) -> TrainingConfig:
    """Return the configuration with which the first teacher learns the votes of all.

    It must reproduce them on strongly augmented patches, and so generalizes better than the votes.
    """
    return config._replace(
        multiply_add_budget=_STUDENT_BUDGET_FRACTION * config.multiply_add_budget,
        learning_rate=config.learning_rate / 2,
        weight_decay=config.weight_decay / 5,
        augmentation_strength=1,
        log_scale_range=_WIDE_LOG_SCALE_RANGE,
        shading_factor=_SHADING_FACTOR,
    )


def configure_refinement(config: TrainingConfig) -> TrainingConfig:
    """Return the configuration for learning the strokes that are still misclassified."""
    student = configure_student(config)
    return _scale_pair_terms(student, _WEAK_PAIR_FACTOR**2)._replace(
        multiply_add_budget=_REFINEMENT_BUDGET_FRACTION * config.multiply_add_budget,
        learning_rate=2 / 3 * config.learning_rate,
        weight_decay=student.weight_decay / 5,
        augmentation_strength=0,
        intensity_jitter=0,
        noise_std=0,
        replay_fraction=0.5,
    )


def _scale_pair_terms(config: TrainingConfig, factor: float) -> TrainingConfig:
    return config._replace(
        score_smoothness=factor * config.score_smoothness, potts_weight=factor * config.potts_weight
    )
