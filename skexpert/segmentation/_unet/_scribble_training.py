"""Training on scribbles: teachers, a student of their predictions, and encircling strokes.

Strokes leave most of an image open, and networks fill it in differently. So several teachers of
different augmentation and loss vote on the unlabeled pixels. One network then learns those votes
together with the strokes, and can fit the hardest strokes without changing elsewhere.
"""

from collections.abc import Sequence

import numpy as np

from ..._core.labels import Labels
from ..._core.lazy.file_arrays import read_point_values
from ..._core.typing import Array
from .._enclosures import Enclosures, find_enclosures
from .._network_base import TrainingSet
from ._ensemble import EnsembleTrainer, Members
from ._layers import interpolate_layers
from ._scribble_config import (
    compute_scribble_budget,
    configure_refinement,
    configure_student,
    configure_teachers,
)
from ._training_config import TrainingConfig
from ._training_data import TrainingData, read_training_data
from ._training_task import (
    TrainingTask,
    add_pseudo_labels,
    build_exterior_task,
    build_scribble_task,
)
from ._warm_start import WarmStart

#: The exterior is learned only if a network that has learned it still finds this fraction of the
#: encircled strokes of planes that it has not seen.
_MIN_HELD_OUT_RECALL = 0.7
#: Scales the learning rate of a warm start, which has too few steps to recover from large ones.
_CORRECTION_RATE_FRACTION = 0.5
#: A network is refined if it misclassifies more than this fraction of the strokes.
_MAX_STROKE_ERROR_RATE = 0.025
#: Scale the votes' weight and their patches' probability then, since they hold back corrections.
_REFINEMENT_VOTE_WEIGHT_FACTOR = 1 / 6
_REFINEMENT_VOTE_ANCHOR_FACTOR = 0.4
#: The fractions of the refinement's change of the weights that are tried, in this order.
_REFINEMENT_STEP_FRACTIONS = (0.4, 0.7)


def train_on_scribbles(
    trainer: EnsembleTrainer,
    arrays: Sequence[Array],
    training_set: TrainingSet,
    data: TrainingData,
    config: TrainingConfig,
    start: WarmStart | None,
) -> tuple[Members, bool | None]:
    """Return networks trained on ``data`` from ``arrays``, and whether they learned an exterior.

    If strokes encircle the others, their exterior may be background, or hold further objects. The
    first teacher is trained as if it were background, and validated on held-out planes. A warm
    start keeps the earlier result. Without such strokes, the result is None.
    """

    def read_exterior_task(labels: list[Labels]) -> TrainingTask:
        relabeled = training_set._replace(labels=labels)
        slicing = trainer.geometry.slicing
        read_data = read_training_data(arrays, relabeled, slicing, trainer.rng, trainer.verbose)
        return build_exterior_task(read_data, trainer.n_classes, trainer.rng)

    _, labels, _, fill_value, balance = training_set
    enclosures = find_enclosures(labels, balance.classes, fill_value, trainer.rng)
    teacher_configs = configure_teachers(config)
    teachers: Members = []
    has_exterior = start.has_exterior if start and enclosures else None
    if enclosures is not None and has_exterior is None:
        teachers = trainer.train_members(
            read_exterior_task(enclosures.training_labels), teacher_configs[:1]
        )
        outer_index = balance.classes.tolist().index(enclosures.value)
        recall = _compute_held_out_recall(trainer, teachers, arrays, enclosures, outer_index)
        has_exterior = recall >= _MIN_HELD_OUT_RECALL
        teachers = teachers if has_exterior else []
    if enclosures and has_exterior:
        task = read_exterior_task(enclosures.labels)
    else:
        task = build_scribble_task(data, trainer.n_classes, trainer.rng)
    if start is not None:
        return _continue_training(trainer, data, task, config, start), has_exterior
    teachers = [*teachers, *trainer.train_members(task, teacher_configs[len(teachers) :])]
    votes = trainer.vote_on_blocks(task.data, teachers)
    task = add_pseudo_labels(task, votes, trainer.n_classes, trainer.rng)
    students = trainer.continue_members(task, configure_student(config), teachers[:1])
    return _refine_members(trainer, data, task, config, students), has_exterior


def _continue_training(
    trainer: EnsembleTrainer,
    strokes: TrainingData,
    task: TrainingTask,
    config: TrainingConfig,
    start: WarmStart,
) -> Members:
    """Return the members of ``start`` after a short training, the shorter the more they know."""
    warm_config = config.shorten_for_warm_start()
    if start.has_new_classes:
        members = trainer.continue_members(task, warm_config, start.members)
        return _refine_members(trainer, strokes, task, config, members)
    pixel_count = np.count_nonzero(strokes.labels >= 0)
    # Even an untrained network is right on about half of the pixels.
    novel_count = min(2 * trainer.compute_error_rate(strokes, start.members), 1) * pixel_count
    factor = compute_scribble_budget(novel_count) / compute_scribble_budget(pixel_count)
    warm_config = warm_config._replace(
        multiply_add_budget=factor * warm_config.multiply_add_budget,
        learning_rate=_CORRECTION_RATE_FRACTION * warm_config.learning_rate,
    )
    return trainer.continue_members(task, warm_config, start.members)


def _refine_members(
    trainer: EnsembleTrainer,
    strokes: TrainingData,
    task: TrainingTask,
    config: TrainingConfig,
    members: Members,
) -> Members:
    """Return ``members``, changed as little as they need to reproduce ``strokes``.

    Training without augmentation learns the hardest strokes, but generalizes worse. Weights between
    those before and after it keep most of both advantages.
    """
    if trainer.compute_error_rate(strokes, members) <= _MAX_STROKE_ERROR_RATE:
        return members
    task = task.scale_pseudo_labels(_REFINEMENT_VOTE_WEIGHT_FACTOR, _REFINEMENT_VOTE_ANCHOR_FACTOR)
    refined = trainer.continue_members(task, configure_refinement(config), members)
    for fraction in _REFINEMENT_STEP_FRACTIONS:
        pairs = zip(members, refined, strict=True)
        candidates = [interpolate_layers(before, after, fraction) for before, after in pairs]
        if trainer.compute_error_rate(strokes, candidates) <= _MAX_STROKE_ERROR_RATE:
            return candidates
    return refined


def _compute_held_out_recall(
    trainer: EnsembleTrainer,
    members: Members,
    arrays: Sequence[Array],
    enclosures: Enclosures,
    outer_index: int,
) -> float:
    """Return the fraction of the held-out, encircled strokes that are not class ``outer_index``."""
    probabilities = [
        read_point_values(trainer.predict(members, array), label.points)
        for array, label in zip(arrays, enclosures.held_out_labels, strict=True)
        if len(label.indices)
    ]
    return float(np.mean(np.concatenate(probabilities).argmax(axis=1) != outer_index))
