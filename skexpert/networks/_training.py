"""Fitting a network with skorch, on a schedule of epochs or of seconds."""

import copy
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping, LRScheduler
from skorch.dataset import Dataset
from torch import Tensor, nn

from .._core.learning.patches import convert_to_patches, make_batch_slices
from .._core.runtime.progress import report_progress
from ._backbones import MuonBackbone
from ._network import TIPoolingModule
from ._optimizer import Muon

_WARMUP_FRACTION = 0.03  # of the schedule
_DECAY_FRACTION = 0.75  # of the schedule
_LABEL_SMOOTHING = 0.1
_UNCERTAINTY_SAMPLING_FRACTION = 0.7  # of an epoch's samples
_MAX_SAMPLING_RATE = 20  # occurrences of one sample in an epoch
_STANDARDIZATION_SAMPLES = 4096
_BATCH_NORM_SAMPLES = 1024
_BATCH_NORM_TIME_FRACTION = 0.02
_MAX_VALIDATION_TIME_FRACTION = 0.1  # for one pass over the validation set
_MIN_VALIDATION_SAMPLES = 64
_MAX_LOSS_WEIGHT = 4  # of one occurrence of a sample, relative to the mean weight

# The first optimizer makes torch import much more of itself, which must not use up max_time.
torch.optim.SGD([torch.zeros(1)])


class WeightedDataset(Dataset):
    """The rows ``rows`` of ``X``, with labels and weights, converted to tensors per batch."""

    def __init__(
        self, network: TIPoolingModule, X: NDArray, rows: NDArray, labels: NDArray, weights: NDArray
    ) -> None:
        self.network = network
        self.array = X
        self.rows = rows
        self.y = labels.astype(np.int64)
        self.weights = (weights / weights.mean()).astype(np.float32)
        # One step with a large loss cannot replace many steps, so large weights are oversampled.
        self.oversampling_factors = np.maximum(self.weights / _MAX_LOSS_WEIGHT, 1)
        self.training_weights = (
            self.weights / self.oversampling_factors * self.oversampling_factors.mean()
        )
        #: A moving average of how close each sample's top two logits are; NaN until it is used.
        self.sample_uncertainty = np.full(len(rows), np.nan, np.float32)

    @property
    def X(self) -> WeightedDataset:  # noqa: N802 (skorch's name)
        """The input from which skorch's scoring callbacks predict, to compare with ``y``."""
        return self

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> tuple[dict[str, Tensor], Tensor]:
        x = self.network.make_input(self.array[np.atleast_1d(self.rows[index])])
        inputs = {
            "x": x if np.ndim(index) else x[0],
            "weight": torch.tensor(self.weights[index]),
            "training_weight": torch.tensor(self.training_weights[index]),
        }
        return {**inputs, "index": torch.tensor(index)}, torch.tensor(self.y[index])

    def select_first(self, n: int) -> WeightedDataset:
        """Return the first ``n`` samples. They are ordered by hash, so this is a random subset."""
        return WeightedDataset(
            self.network, self.array, self.rows[:n], self.y[:n], self.weights[:n]
        )

    def sample_epoch(self, batch_size: int) -> list[NDArray]:
        """Return the batches of one epoch, as ``len(self)`` indices sampled systematically.

        Uncertain samples and those with large weights are oversampled. Uncertainty does not depend
        on the label, so mislabeled samples are not favored.
        """
        rates = np.ones(len(self))
        mean_uncertainty = self.sample_uncertainty.mean()
        if mean_uncertainty > 0:
            fraction = _UNCERTAINTY_SAMPLING_FRACTION
            rates = 1 - fraction + fraction * self.sample_uncertainty / mean_uncertainty
            rates = rates.clip(max=_MAX_SAMPLING_RATE)
        epoch_size = max(len(self), 2)  # Batch normalization needs two samples.
        cumulative_rates = (rates * self.oversampling_factors).cumsum(dtype=np.float64)
        positions = torch.randperm(epoch_size).numpy() + torch.rand(1).item()
        indices = cumulative_rates.searchsorted(positions * cumulative_rates[-1] / epoch_size)
        return np.array_split(indices.clip(max=len(self) - 1), max(epoch_size // batch_size, 1))

    def update_uncertainty(self, index: NDArray, logits: Tensor) -> None:
        """Update ``sample_uncertainty[index]`` from the margins between the top two ``logits``."""
        negative_margins = logits.topk(2).values.diff()[:, 0]
        current = negative_margins.sigmoid().cpu().numpy()
        previous = self.sample_uncertainty[index]
        averaged = 0.3 * previous + 0.7 * current
        self.sample_uncertainty[index] = np.where(np.isnan(previous), current, averaged)


@dataclass
class TrainingSchedule:
    """Training progress toward ``n_steps`` or ``deadline``, a `time.perf_counter` value."""

    n_steps: float
    deadline: float
    step: int = 0
    start_time: float = math.nan

    def start_timer(self) -> None:
        self.start_time = time.perf_counter()

    def get_progress(self) -> float:
        """Return the completed fraction of the steps or of the time, whichever is larger."""
        if not self.step:
            return 0
        available_seconds = max(
            (self.deadline - self.start_time) * (1 - _BATCH_NORM_TIME_FRACTION), 1e-9
        )
        elapsed_seconds = time.perf_counter() - self.start_time
        return min(max(self.step / self.n_steps, elapsed_seconds / available_seconds), 1)

    def get_learning_rate_factor(self) -> float:
        """Return the learning rate's factor: linear warmup, a plateau, and linear decay to 0."""
        progress = self.get_progress()
        return min(0.05 + progress / _WARMUP_FRACTION, 1, (1 - progress) / _DECAY_FRACTION)


class _StopTraining(Exception):  # noqa: N818 (control flow, like StopIteration)
    """The schedule or a callback has ended training."""


class _BatchLoader:
    """Iterates over random batches until ``schedule`` ends or, without one, in order."""

    def __init__(
        self, samples: Dataset, batch_size: int, schedule: TrainingSchedule | None = None
    ) -> None:
        self.samples = samples
        self.batch_size = batch_size
        self.schedule = schedule

    def __iter__(self) -> Iterator[Any]:
        if self.schedule is None:
            yield from torch.utils.data.DataLoader(self.samples, self.batch_size)
            return
        for index in self.samples.sample_epoch(self.batch_size):
            yield self.samples[index]
            if self.schedule.get_progress() == 1:
                return


@contextmanager
def _record_interrupts() -> Iterator[list[int]]:
    """Yield a list to which each SIGINT (Ctrl-C) received within the context is appended."""
    signals: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield signals
        return

    def record_signal(number: int, frame: Any) -> None:
        signals.append(number)
        handler(number, frame)

    signal.signal(signal.SIGINT, record_signal)
    try:
        yield signals
    finally:
        signal.signal(signal.SIGINT, handler)


class _Trainer(NeuralNetClassifier):
    """skorch's training loop with sample weights, a schedule, and Ctrl-C as an error."""

    samples: WeightedDataset
    schedule: TrainingSchedule
    show_progress: Callable[[float], None]
    signals: Sequence[int] = ()
    interrupt: KeyboardInterrupt | None = None

    def check_data(self, X: Any, y: Any) -> None:
        """Skip skorch's validation: `TIPoolingNet` has validated the data."""

    def get_iterator(self, dataset: Any, training: bool = False) -> _BatchLoader:
        if training:
            return _BatchLoader(dataset, self.batch_size, self.schedule)
        return _BatchLoader(dataset, self.module_.batch_size)

    def infer(self, x: Any, **fit_params: Any) -> Tensor:
        return super().infer(x["x"] if isinstance(x, dict) else x)

    def get_loss(self, y_pred: Tensor, y_true: Any, X: Any = None, training: bool = False) -> Any:
        losses = super().get_loss(y_pred, y_true)
        return (losses * X["training_weight" if training else "weight"].to(losses)).mean()

    def train_step(self, batch: Any, **fit_params: Any) -> Any:
        if not any(isinstance(callback, LRScheduler) for _, callback in self.callbacks_):
            self.optimizer_.param_groups[0]["lr"] = (
                self.lr * self.schedule.get_learning_rate_factor()
            )
        step = super().train_step(batch, **fit_params)
        if not step["loss"].isfinite():
            raise ValueError("Training has diverged: the loss is not finite. Lower learning_rate.")
        self.samples.update_uncertainty(batch[0]["index"].numpy(), step["y_pred"].detach())
        self.schedule.step += 1
        self.show_progress(self.schedule.get_progress())
        return step

    def notify(self, method_name: str, **kwargs: Any) -> None:
        if method_name == "on_epoch_begin" and self.schedule.get_progress() == 1:
            raise _StopTraining
        try:
            super().notify(method_name, **kwargs)
        except KeyboardInterrupt:
            # skorch's callbacks also raise KeyboardInterrupt, to request a stop.
            if not self.signals and method_name in ("on_batch_end", "on_epoch_end"):
                raise _StopTraining from None
            raise

    def fit_loop(self, X: Any, y: Any = None, epochs: Any = None, **fit_params: Any) -> Any:
        self.schedule.start_timer()
        try:
            with _record_interrupts() as self.signals:
                super().fit_loop(X, y, epochs, **fit_params)
        except _StopTraining:
            pass
        except KeyboardInterrupt as interrupt:  # skorch would report the fit as successful.
            self.interrupt = interrupt
        return self


def train_network(
    network: TIPoolingModule,
    samples: WeightedDataset,
    validation: WeightedDataset | None,
    *,
    n_epochs: int | None,
    deadline: float,
    batch_size: int,
    learning_rate: float | None,
    patience: int | None,
    callbacks: Sequence[Any],
    verbose: int,
) -> list[dict[str, float]]:
    """Fit a network in place by ``deadline``, on `time.perf_counter`; return each epoch's log."""
    _fit_input_standardization(network, samples)
    _initialize_output_layer(network.head[-1], samples)
    _raise_mmap_threshold()
    if validation is not None and math.isfinite(deadline):
        validation, seconds = _limit_validation_set(network, validation, deadline)
        deadline -= seconds
    callbacks = [_copy_callback(callback) for callback in callbacks]
    if patience is not None:
        callbacks.append(EarlyStopping(patience=patience, threshold=0, load_best=True))
    body = network.standardized_backbone.body
    optimizer: dict[str, Any] = {"optimizer": torch.optim.AdamW, "lr": learning_rate or 1e-3}
    if isinstance(body, MuonBackbone):
        matrices = body.get_hidden_weights()
        optimizer = {
            "optimizer": Muon,
            "optimizer__matrices": matrices,
            "lr": learning_rate or 3e-3,
        }
    trainer = _Trainer(
        network,
        criterion=nn.CrossEntropyLoss(reduction="none", label_smoothing=_LABEL_SMOOTHING),
        max_epochs=n_epochs or 2**31,
        batch_size=batch_size,
        train_split=None if validation is None else lambda *_, **__: (samples, validation),
        callbacks=callbacks,
        classes=np.arange(network.n_classes),
        device=network.standardized_backbone.scale.device,
        verbose=0,
        **optimizer,
    )
    n_steps = (n_epochs or math.inf) * max(len(samples) // batch_size, 1)
    trainer.samples = samples
    trainer.schedule = TrainingSchedule(n_steps, deadline)
    with report_progress("Training", 1, verbose) as advance:
        reported_fraction = 0.0

        def show_progress(fraction: float) -> None:
            nonlocal reported_fraction
            advance(fraction - reported_fraction)
            reported_fraction = fraction

        trainer.show_progress = show_progress
        trainer.fit(samples, None)
    if trainer.interrupt:
        raise trainer.interrupt
    _recompute_batch_norm_statistics(network, samples, batch_size, trainer.schedule.step)
    return [
        {key: np.asarray(value).item() for key, value in epoch.items() if isinstance(value, Real)}
        for epoch in trainer.history
    ]


def _limit_validation_set(
    network: TIPoolingModule, validation: WeightedDataset, deadline: float
) -> tuple[WeightedDataset, float]:
    """Return the validation samples that the time budget allows, and one pass's seconds."""
    probe_indices = np.arange(min(network.batch_size, len(validation)))
    inputs, _ = validation[probe_indices]
    x = inputs["x"]
    durations = []
    for _ in range(2):  # The first call is the slower.
        start = time.perf_counter()
        with torch.no_grad():
            network.eval()(x).cpu()
        durations.append(time.perf_counter() - start)
    seconds_per_sample = max(min(durations), 1e-9) / len(x)
    budget_seconds = _MAX_VALIDATION_TIME_FRACTION * (deadline - time.perf_counter())
    sample_count = max(int(budget_seconds / seconds_per_sample), _MIN_VALIDATION_SAMPLES)
    validation = validation.select_first(sample_count)
    return validation, seconds_per_sample * len(validation)


def _copy_callback(callback: Any) -> Any:
    """Copy a callback or a (name, callback) pair: skorch keeps the state of a fit in them."""
    return tuple(map(copy.copy, callback)) if isinstance(callback, tuple) else copy.copy(callback)


def _raise_mmap_threshold() -> None:
    """Allocate and free 31 MiB, after which glibc reuses smaller blocks instead of calling mmap."""
    np.empty(31 * 2**20, np.uint8)


def _fit_input_standardization(network: TIPoolingModule, samples: WeightedDataset) -> None:
    """Set the input's offset and scale to each channel's training mean and standard deviation."""
    rows = samples.rows[:: -(-len(samples) // _STANDARDIZATION_SAMPLES)]
    counts, means, variances = [], [], []
    for batch in make_batch_slices(len(rows), math.prod(network.layout)):
        patches = convert_to_patches(samples.array[rows[batch]], network.layout).astype(
            np.float64, order="C"
        )
        values = network.plan.elements.apply_nonlinear_chains(patches).reshape(
            -1, network.layout[-1]
        )
        counts.append(len(values))
        means.append(values.mean(axis=0))
        variances.append(values.var(axis=0))
    mean = np.average(means, axis=0, weights=counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=counts))
    is_constant = std <= 1e-7 * np.abs(mean)
    network.standardized_backbone.offset.view(-1).copy_(torch.from_numpy(mean))
    network.standardized_backbone.scale.view(-1).copy_(
        torch.from_numpy(np.where(is_constant, 1, std))
    )


def _initialize_output_layer(output: Any, samples: WeightedDataset) -> None:
    """Initialize the layer ``output`` to predict the class prior, which a bias learns slowly."""
    class_prior = np.bincount(samples.y, samples.weights, output.out_features) / len(samples)
    smoothed = (1 - _LABEL_SMOOTHING) * class_prior + _LABEL_SMOOTHING / len(class_prior)
    with torch.no_grad():
        output.weight.mul_(0.1)
        output.bias.copy_(torch.from_numpy(np.log(smoothed)))


def _recompute_batch_norm_statistics(
    network: TIPoolingModule, samples: WeightedDataset, batch_size: int, n_steps: int
) -> None:
    """Recompute the running statistics under inference conditions: all views, no augmentation."""
    batch_norms = [m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    network.eval()
    for norm in batch_norms:
        norm.train().reset_running_stats()
        norm.momentum = None
    # A forward pass costs under half a step.
    batch_budget = 2 * _BATCH_NORM_TIME_FRACTION * n_steps / len(network.groups)
    n_batches = (
        min(max(int(batch_budget), 4), -(-_BATCH_NORM_SAMPLES // batch_size)) if batch_norms else 0
    )
    with torch.no_grad():
        for index in samples.sample_epoch(batch_size)[:n_batches]:
            network(samples[index][0]["x"])
    network.eval()
