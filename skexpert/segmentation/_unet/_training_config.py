"""The network's size and training hyperparameters, chosen from the amount of labeled data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._execution_plan import BATCH_SIZE

#: Numbers of labeled pixels, of up to three classes, and their budgets in multiply-adds.
_BUDGETS = ((5e3, 1.7e11), (1e5, 5.07e11), (4e6, 2.8e12))
#: The overhead per pixel of a patch, in multiply-adds.
_OVERHEAD_PER_PIXEL = 1200
#: The overhead per weight of an optimizer step, in multiply-adds.
_OVERHEAD_PER_WEIGHT = 250
#: A network learns little in fewer steps, whatever their cost.
MIN_STEP_COUNT = 120
#: A warm start gets this fraction of the budget.
_WARM_BUDGET_FRACTION = 0.25
#: It also gets this fraction of the learning rate and of the weight decay.
_WARM_RATE_FRACTION = 0.5


class TrainingConfig(NamedTuple):
    """The architecture's widths and the training hyperparameters.

    Attributes
    ----------
    widths : tuple of int
        The number of channels of each level.
    patch_size : int
        The height and width of a training patch, in pixels.
    multiply_add_budget : float
        Training ends after this many multiply-adds, counted as in dense convolutions.
    learning_rate : float
        The peak of the schedule.
    weight_decay : float
        The total decay over all steps, at the peak learning rate.
    augmentation_strength : float
        From 0 to 1: the strength of scaling and elastic deformation.
    anneal_augmentation : bool
        Whether augmentation decays to 0, so that training ends on unaltered images.
    intensity_jitter : float
        From 0 to 1: the strength of the gain and offset augmentation.
    min_step_count : float
        Training takes this many steps even if they exceed the budget.
    gain_jitter_factor : float
        Scales the jitter of the gain alone. A large jitter of the offset would teach the network to
        ignore brightness, and to miss the interior of confluent objects.
    min_jitter_strength : float
        From 0 to 1: the fraction of ``intensity_jitter`` that annealing leaves.
    shading_factor : float
        Times ``intensity_jitter``, the strength of `apply_shading`. It is not annealed.
    black_levels : ndarray of shape (n_channels,), optional
        The normalized value of a raw 0. If given, some patches get a dark, unlabeled margin.
    noise_std : float
        The additive noise, in standard deviations of the input.
    log_scale_range : float
        The range of the logarithm of the scale factor, at full augmentation strength.
    replay_fraction : float
        The fraction of patches that are sampled where recent patches had large errors.
    score_smoothness, potts_weight : float
        The weights of the two pair terms of ``_loss.pxd``.
    has_periodic_patches : bool
        Whether each layer pads a patch with its opposite edge instead of zeros. Zeros within the
        receptive field of every pixel become a signal, which the middle of an image lacks.
    pair_offsets : tuple of (int, int)
        The (row, column) offsets between the pixels of those pairs.
    edge_contrast, global_contrast_fraction, contrast_radius
        The parameters of their affinities; see ``_affinities.pxd``.
    """

    widths: tuple[int, ...]
    patch_size: int
    multiply_add_budget: float
    learning_rate: float
    weight_decay: float
    augmentation_strength: float
    anneal_augmentation: bool
    intensity_jitter: float = 1
    min_step_count: float = 1
    gain_jitter_factor: float = 1
    min_jitter_strength: float = 0
    shading_factor: float = 0
    black_levels: NDArray | None = None
    noise_std: float = 0
    log_scale_range: float = 0.35
    replay_fraction: float = 0
    score_smoothness: float = 0
    potts_weight: float = 0
    has_periodic_patches: bool = False
    pair_offsets: tuple[tuple[int, int], ...] = ((0, 1), (1, 0), (2, 2), (2, -2))
    edge_contrast: float = 0.7
    global_contrast_fraction: float = 0.03
    contrast_radius: int = 6

    def compute_step_cost(self, forward_cost: int, n_weights: int) -> int:
        """Return a step's multiply-adds, given those of one patch's forward pass."""
        patch_cost = 3 * forward_cost + _OVERHEAD_PER_PIXEL * self.patch_size**2
        return BATCH_SIZE * patch_cost + _OVERHEAD_PER_WEIGHT * n_weights

    def compute_step_count(self, step_cost: int) -> int:
        """Return the number of training steps."""
        return math.ceil(max(self.multiply_add_budget / step_cost, self.min_step_count))

    def shorten_for_warm_start(self) -> TrainingConfig:
        """Return the configuration for continuing the training of fitted networks."""
        return self._replace(
            multiply_add_budget=_WARM_BUDGET_FRACTION * self.multiply_add_budget,
            min_step_count=_WARM_BUDGET_FRACTION * self.min_step_count,
            learning_rate=_WARM_RATE_FRACTION * self.learning_rate,
            weight_decay=_WARM_RATE_FRACTION * _WARM_BUDGET_FRACTION * self.weight_decay,
        )


class SizeRequest(NamedTuple):
    """The parameters that set a network's size. None lets the labels decide."""

    effort: float
    n_levels: int | None
    width: int | None


def choose_mask_config(
    class_counts: NDArray,
    block_shapes: Sequence[Sequence[int]],
    n_channels: int,
    request: SizeRequest,
) -> TrainingConfig:
    """Return a configuration: for few labels a small network, few steps and strong augmentation.

    ``class_counts`` are the labeled pixels of each class, in blocks of ``block_shapes``.
    """
    labeled_count = class_counts.sum()
    log_count_range = np.log([_BUDGETS[0][0], _BUDGETS[-1][0]])
    data_size_factor = float(np.interp(np.log(labeled_count), log_count_range, (0, 1)))
    budget = request.effort * interpolate_budget(labeled_count, _BUDGETS)
    budget *= math.sqrt(min(max(len(class_counts), 3), 8) / 3)
    # A patch around an isolated label has little loss signal, so many cheap patches are needed.
    is_sparse = labeled_count < 0.05 * sum(map(math.prod, block_shapes))
    has_isolated_labels = budget < 3.5e11 and is_sparse
    if has_isolated_labels:
        budget *= 1.3
    n_levels = request.n_levels or (2 if has_isolated_labels else 3 if budget < 4.9e11 else 4)
    signal_count = max(n_channels + 1, len(class_counts))
    width = request.width or _choose_mask_width(signal_count, budget, data_size_factor)
    cell_count = 4 if n_levels > 4 else 6 if budget < 1.35e12 else 8
    patch_size = 32 if n_levels < 3 else cell_count * 2**n_levels
    return TrainingConfig(
        list_widths(width, n_levels),
        limit_patch_size(patch_size, n_levels, block_shapes),
        budget,
        learning_rate=0.007 + 0.018 * data_size_factor,
        weight_decay=(1 + 2 * data_size_factor) * math.sqrt(request.effort),
        augmentation_strength=1 - 0.8 * data_size_factor,
        anneal_augmentation=not has_isolated_labels,
        min_step_count=MIN_STEP_COUNT * min(request.effort, 1),
        noise_std=1.2 - 1.1 * data_size_factor,
        replay_fraction=0.4 * data_size_factor,
    )


def interpolate_budget(pixel_count: float, budgets: Sequence[tuple[float, float]]) -> float:
    """Interpolate the (pixel count, budget) pairs ``budgets`` on logarithmic axes."""
    log_counts, log_budgets = np.log(budgets).T
    return math.exp(np.interp(np.log(max(pixel_count, 1)), log_counts, log_budgets))


def list_widths(first_width: int, n_levels: int) -> tuple[int, ...]:
    """Return each level's channel count."""
    increments = (0, 8, 24, *[40] * n_levels)[:n_levels]
    max_width = max(64, 2 * first_width)
    return tuple(min(first_width + increment, max_width) for increment in increments)


def compute_min_width(signal_count: int, max_narrow_signal_count: int) -> int:
    """Return the least channel count of a first level that carries ``signal_count`` values."""
    # Eight channels hold one feature, which is a single number in a constant region.
    return 16 if signal_count <= max_narrow_signal_count else 24 if signal_count < 7 else 32


def _choose_mask_width(signal_count: int, budget: float, data_size_factor: float) -> int:
    """Return the first level's channel count, which grows with the labels and the budget."""
    min_width = compute_min_width(signal_count, max_narrow_signal_count=2)
    if budget < 1.1e12 or data_size_factor < 0.3:
        return min_width
    return max(24 if budget < 4e12 else 32, min_width)


def limit_patch_size(size: int, n_levels: int, block_shapes: Sequence[Sequence[int]]) -> int:
    """Return ``size``, or the multiple of the coarsest level's stride that suits smaller images."""
    stride = 2**n_levels
    block_length = float(np.median(list(map(max, block_shapes))))
    # A patch much larger than the images would keep its zero padding further away than in predict.
    return min(size, max(round(block_length / stride), 1) * stride)
