"""The base class of the single tree and the single jungle."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from .._core.sklearn_compat import Interval, StrOptions
from ._base import ConvolutionalLearner, TreeModel
from ._graph_training import GraphTrainer
from ._growth import GrowthConfig
from ._selection import fit_whitened_graph
from ._space import KernelSpace
from ._split import TrainingSet
from ._whitening import MAX_REDUCED_COEFS

#: The covariance penalty stores every transformed copy of every sample, a few times over.
_MAX_COPY_BYTES = 2**27


class GraphLearner(ConvolutionalLearner):
    """Base class of the classifiers that consist of one decision graph."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **ConvolutionalLearner._parameter_constraints,
        "growth": [StrOptions({"auto", "greedy", "classes", "paper"})],
        "penalty": [StrOptions({"auto", "smoothness", "covariance", "tangent"})],
        "refine": [Interval(Real, 0, None, closed="left"), StrOptions({"auto"})],
        "routing": [StrOptions({"auto", "soft", "hard"})],
    }

    growth: str
    penalty: str
    refine: float | str
    routing: str
    verbose: int

    def _build_growth_config(self, n_classes: int) -> GrowthConfig:
        """Return the settings for greedy growth."""
        raise NotImplementedError

    def _fit_model(
        self, data: TrainingSet, rng: np.random.Generator, n_threads: int
    ) -> tuple[TreeModel, KernelSpace]:
        config = self._build_growth_config(data.n_classes)
        refine = self.refine
        if self.growth == "paper":
            learn_split: Callable[..., Any] = config.learn_split
            config = replace(config, learn_split=partial(learn_split, follows_paper=True))
        # Refinement would undo a smoothness that the caller has chosen.
        if refine == "auto" and (self.growth == "paper" or self.smoothness != "auto"):
            refine = 0
        trainer = GraphTrainer(config, self.growth, refine, self.routing, n_threads, self.verbose)
        if self._uses_covariance(data):
            return fit_whitened_graph(trainer, data, self.penalty, rng)
        return trainer.fit_graph(data, self.growth, None, rng), data.space

    def _uses_covariance(self, data: TrainingSet) -> bool:
        """Return whether ``penalty`` resolves to "covariance" or "tangent"."""
        space = data.space
        if self.penalty == "tangent" and space.steerable:
            raise ValueError("penalty='tangent' needs basis='pixel', got the steerable basis.")
        if self.growth == "paper" and self.penalty in ("covariance", "tangent"):
            raise ValueError(
                f"growth='paper' needs penalty='smoothness', got penalty={self.penalty!r}."
            )
        if self.penalty != "auto":
            return self.penalty != "smoothness"
        if self.growth == "paper" or self.smoothness != "auto" or data.is_pixelwise:
            return False
        copy_bytes = 4 * space.n_transformations * min(space.n_coefs, MAX_REDUCED_COEFS)
        return len(data.samples) * copy_bytes <= max(_MAX_COPY_BYTES, data.samples.nbytes)
