"""Small multilayer perceptrons (MLPs), trained on a stream of samples.

scikit-learn's support neither these losses nor streaming with a learning rate schedule.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ..._core.learning.optimizers import AdamW
from ..._core.learning.softmax import compute_softmax
from ..._core.runtime.threads import raise_if_cancelled

#: Per layer, float32 weights of shape (n_in, n_out) and biases. Hidden layers use ReLU.
type Layers = list[tuple[NDArray, NDArray]]
#: Maps outputs and targets to the gradient of the loss with respect to the outputs.
type LossGradient = Callable[[NDArray, NDArray], NDArray]
#: Maps the current network (None at first) and the completed fraction to features and targets.
type ChunkSampler = Callable[[Layers | None, float], tuple[NDArray, NDArray]]

_BATCH_SIZE = 128
_MAX_CHUNK_SIZE = 16_384
#: The peak learning rate for `_REFERENCE_STEP_COUNT` steps. Shorter trainings use a higher one.
_LEARNING_RATE = 5e-3
_REFERENCE_STEP_COUNT = 4000
_MAX_LEARNING_RATE = 0.02
_WARMUP_FRACTION = 0.03
_WEIGHT_DECAY = 0.1
_ADAM_EPSILON = 1e-12
#: Added to each feature's standard deviation before standardization.
_STD_EPSILON = np.float32(0.03)
#: Logits are clipped to this, to avoid slow subnormal probabilities.
_MIN_LOGIT = -20


class MLPConfig(NamedTuple):
    """The number of training samples and the hidden layer widths of an MLP."""

    n_samples: int
    widths: tuple[int, ...]
    #: The standard deviation of the weight of a random other row that is added to each row. It
    #: keeps the network from overfitting to the object's context.
    mixup_strength: float = 0.0
    #: A progress callback, called with the fraction of the training that each chunk covers.
    advance: Callable[[float], None] | None = None

    def scale_effort(self, effort: float, advance: Callable[[float], None]) -> MLPConfig:
        """Return the configuration for ``effort`` times the samples, with a progress callback."""
        widths = tuple(max(round(width * effort**0.25), 8) for width in self.widths)
        n_samples = max(int(self.n_samples * effort), 8 * _BATCH_SIZE)
        return self._replace(n_samples=n_samples, widths=widths, advance=advance)

    @property
    def chunk_size(self) -> int:
        """The number of rows to sample at once."""
        return min(_MAX_CHUNK_SIZE, self.n_samples // 2)

    def sample_chunk(
        self, sample_rows: Callable[[int, int], tuple[NDArray, NDArray]], n_images: int
    ) -> tuple[NDArray, NDArray]:
        """Concatenate equally many rows from ``sample_rows(image_index, n_rows)`` per image."""
        rows_per_image = -(-self.chunk_size // n_images)
        features, targets = zip(
            *(sample_rows(i, rows_per_image) for i in range(n_images)), strict=True
        )
        return np.concatenate(features), np.concatenate(targets, dtype=np.float32)


def compute_outputs(layers: Layers, features: NDArray) -> NDArray:
    """Return the outputs for rows of features."""
    return _compute_activations(layers, features)[-1]


def _compute_activations(layers: Layers, features: NDArray) -> list[NDArray]:
    """Return ``features`` and the output of each layer."""
    values = [features]
    for i, (weights, biases) in enumerate(layers):
        out = values[-1] @ weights
        out += biases
        values.append(out if i == len(layers) - 1 else np.maximum(out, 0, out=out))
    return values


def backpropagate_loss(
    layers: Layers, features: NDArray, targets: NDArray, loss_gradient: LossGradient, out: Layers
) -> None:
    """Write the gradient of the summed loss into ``out``."""
    *inputs, outputs = _compute_activations(layers, features)
    error = loss_gradient(outputs, targets)
    for i in reversed(range(len(layers))):
        np.matmul(inputs[i].T, error, out=out[i][0])
        error.sum(axis=0, out=out[i][1])
        if i:
            error = error @ layers[i][0].T
            error *= inputs[i] > 0


def compute_logistic_gradient(outputs: NDArray, targets: NDArray) -> NDArray:
    """Return the gradient of the binary cross-entropy of one logit against a target in [0, 1]."""
    return expit(np.maximum(outputs, _MIN_LOGIT)) - targets


def compute_class_probabilities(layers: Layers, features: NDArray) -> NDArray:
    """Return the softmax of the network's outputs for each row of ``features``."""
    return compute_softmax(compute_outputs(layers, features), 1, min_log_ratio=_MIN_LOGIT)


def compute_softmax_gradient(outputs: NDArray, targets: NDArray) -> NDArray:
    """Return the gradient of the softmax cross-entropy against rows of probabilities."""
    return compute_softmax(outputs, 1, min_log_ratio=_MIN_LOGIT) - targets


def compute_laplace_gradient(outputs: NDArray, targets: NDArray) -> NDArray:
    """Return the gradient of the Laplace negative log-likelihood.

    The first half of the columns of ``outputs`` holds locations, and the second half log scales.
    """
    locations, log_scales = np.split(outputs, 2, axis=1)
    errors = locations - targets
    inverse_scales = np.exp(-log_scales.clip(-3, 3))
    return np.hstack([np.sign(errors) * inverse_scales, 1 - np.abs(errors) * inverse_scales])


def train_mlp(
    sample_chunk: ChunkSampler,
    config: MLPConfig,
    n_outputs: int,
    loss_gradient: LossGradient,
    rng: np.random.Generator,
) -> Layers:
    """Train an MLP with AdamW, on chunks from ``sample_chunk`` whose rows are each used once."""
    features, targets = sample_chunk(None, 0.0)
    mean = features.mean(axis=0)
    gain = 1 / (features.std(axis=0) + _STD_EPSILON)
    shapes = list(itertools.pairwise([features.shape[1], *config.widths, n_outputs]))
    n_parameters = sum((n_in + 1) * n_out for n_in, n_out in shapes)
    parameters, gradient = np.zeros((2, n_parameters), np.float32)
    layers = _split_parameters(parameters, shapes)
    layer_gradients = _split_parameters(gradient, shapes)
    for weights, _ in layers[:-1]:
        weights[:] = rng.normal(0, 0.7 / math.sqrt(len(weights)), weights.shape)
    optimizer = AdamW(parameters, _WEIGHT_DECAY, _ADAM_EPSILON)

    def export_layers() -> Layers:
        """Return a copy of the network, with the standardization folded into its first layer."""
        first_weights = layers[0][0] * gain[:, np.newaxis]
        first_biases = layers[0][1] - mean @ first_weights
        return [(first_weights, first_biases), *((w.copy(), b.copy()) for w, b in layers[1:])]

    step = 0
    n_steps = math.ceil(config.n_samples / _BATCH_SIZE)
    peak_rate = min(_LEARNING_RATE * math.sqrt(_REFERENCE_STEP_COUNT / n_steps), _MAX_LEARNING_RATE)
    while True:
        if config.advance:
            config.advance(min(len(features) / config.n_samples, 1 - step / n_steps))
        features -= mean
        features *= gain
        order = rng.permutation(len(features))
        for rows in np.array_split(order, max(len(order) // _BATCH_SIZE, 1)):
            raise_if_cancelled()
            batch = features[rows]
            mixup = features[rng.integers(len(order), size=len(rows))]
            mixup *= config.mixup_strength * rng.standard_normal((len(rows), 1), np.float32)
            batch += mixup
            backpropagate_loss(layers, batch, targets[rows], loss_gradient, layer_gradients)
            warmup = (step + 1) / (_WARMUP_FRACTION * n_steps)
            optimizer.apply_gradient(gradient, peak_rate * min(1 - step / n_steps, warmup))
            step += 1
            if step == n_steps:
                return export_layers()
        features, targets = sample_chunk(export_layers(), step / n_steps)


def _split_parameters(flat: NDArray, shapes: Sequence[tuple[int, int]]) -> Layers:
    """Return layers of the given ``shapes`` as views of the array ``flat``."""
    parts = np.split(flat, np.cumsum([(n_in + 1) * n_out for n_in, n_out in shapes])[:-1])
    blocks = [part.reshape(-1, n_out) for part, (_, n_out) in zip(parts, shapes, strict=True)]
    return [(block[:-1], block[-1]) for block in blocks]
