"""A segmenter that learns from masks with one id per object, and predicts such masks."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from ... import metrics
from ..._core.base import (
    COMMON_CONSTRAINTS,
    ImageEstimator,
    convert_to_input_backend,
    map_samples,
    rollback_on_error,
)
from ..._core.image import Image
from ..._core.label_checks import skip_label_checks
from ..._core.lazy.dask_arrays import is_lazy
from ..._core.lazy.file_arrays import cache_image_reads
from ..._core.lazy.operations import map_overlap
from ..._core.lazy.regions import Region, get_working_memory, make_full_region
from ..._core.lazy.resampling import resize_array
from ..._core.lazy.tiling import materialize_array
from ..._core.normalization import Normalize
from ..._core.runtime.threads import set_default_n_jobs
from ..._core.seeds import make_generator
from ..._core.sklearn_compat import Interval, StrOptions
from ..._core.typing import Array, RandomStateLike, Samples
from ..._core.validation import convert_to_input_container
from ...objects import label_blocks
from ...transformations import Transformation
from .._base import predict_lazy_probabilities
from .._nested import disable_progress
from .._postprocessing._agglomeration import BLOCK_BYTES_PER_PIXEL, choose_blocks
from .._unet._segmenter import EquivariantUNet
from ._decoder import Decoder
from ._decoder_fitting import fit_decoder
from ._encoded_examples import encode_examples, sample_windows
from ._examples import Example, check_complete_annotation, read_examples
from ._fragments import Prediction
from ._layout import WorkingGrid, choose_working_grid
from ._omissions import OmissionCriteria, detect_omissions, unlabel_omitted_objects
from ._targets import PROBABILITY_CHANNELS, PROBABILITY_COUNT

#: The pixel count of the windows on which the decoder is fitted, at ``effort=1`` and above.
_DECODER_PIXEL_COUNT = 2**22
_MIN_DECODER_PIXEL_COUNT = 2**21
#: The network's budget grows with the root of its class count, from 3. It gets that of this many.
_BUDGETED_CLASS_COUNT = 2.4
#: Counts of labeled pixels, and their factors on that budget. Outlines take longer than classes.
_BUDGET_FACTORS = ((1e5, 1), (1e6, 1.67), (4e6, 0.94))


class InstanceSegmenter(ImageEstimator):
    """Learn from masks with one id per object, and give each object in a new image its own id.

    An `EquivariantUNet` learns the objects' outlines and cores. A watershed splits its prediction
    into fragments, which are agglomerated into objects; in a stack of thick sections, first within
    the sections and then across them. The thresholds, and classifiers of merges and of false
    objects, are fitted to the training objects. Objects may touch, branch or fill the image.

    Parameters
    ----------
    transformations : "auto", Transformation or None, default="auto"
        The `Rotations` and `Reflections` that must not change the result. "auto" is all of them.
    scale : "auto" or float, default="auto"
        The magnification at which the network sees the images. "auto" reduces large objects to
        about 22 pixels across, unless that would erase thin ones, and doubles tiny ones.
    effort : float, default=1
        Scales the time of training, which on two cores is up to about 30 seconds.
    unlabeled : int or None, default=-1
        The value of pixels that are not annotated. They may cut through objects.
    normalize : "auto", "robust", (low, high) or None, default="auto"
        How to scale each sample's intensities, as in `EquivariantUNet`.
    spacing : sequence of float, optional
        The distance between the pixels of plain arrays. If a volume's is unknown, the section
        thickness is measured on the training data.
    device : str, default="cpu"
        Where the fitted network predicts. "cuda", "mps" or another torch device needs the extra
        ``torch``. Training, the watershed and the agglomeration always run on the CPU.
    n_jobs : int, optional
        The number of threads; None is every core. It changes no result.
    random_state : int or RandomState, optional
        Seeds the network's training.
    verbose : int, default=0
        Show progress bars.

    Attributes
    ----------
    network_ : EquivariantUNet
        The fitted network.
    scale_ : float
        The resolved ``scale``.
    spacing_, unit_ : tuple of float and str, or None
        The training images' median pixel size, if known. Other images are resampled to it.

    See Also
    --------
    skexpert.objects.label_objects : Objects from the mask of any other segmenter.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import InstanceSegmenter
    >>> rows, columns = np.mgrid[:48, :48]
    >>> ids = np.zeros((48, 48), int)
    >>> for index, (row, column) in enumerate([(12, 12), (12, 25), (34, 16), (32, 36)]):
    ...     ids[np.hypot(rows - row, columns - column) < 7] = index + 1
    >>> image = np.random.default_rng(0).normal(ids > 0, 0.1)
    >>> model = InstanceSegmenter(effort=0.3, random_state=0).fit([image], [ids])
    >>> int(model.predict([image.T])[0].max())
    4
    """

    _predicts_instances = True
    _resamples_input = True
    _learns_normalization = True
    #: ``predict`` reads a lazy sample at once, because an id depends on all of the blocks.
    _streams = False
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **COMMON_CONSTRAINTS,
        "transformations": [StrOptions({"auto"}), Transformation, None],
        "scale": [StrOptions({"auto"}), Interval(Real, 0, 4, closed="right")],
        "effort": [Interval(Real, 0, None, closed="neither")],
        "unlabeled": [Integral, None],
        "device": [str],
    }

    def __init__(
        self,
        transformations: Transformation | str | None = "auto",
        *,
        scale: float | str = "auto",
        effort: float = 1,
        unlabeled: int | None = -1,
        normalize: Normalize = "auto",
        spacing: Sequence[float] | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.transformations = transformations
        self.scale = scale
        self.effort = effort
        self.unlabeled = unlabeled
        self.normalize = normalize
        self.spacing = spacing
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: Samples) -> Self:
        """Learn from images and their objects.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample, channels last.
        y : sequence of label images
            One positive id per object, and 0 for the background, if there is any. Separate regions
            of one value are separate objects, so a binary mask is valid too. Regions of 0 that the
            network confuses with the objects are ignored, if they are many.

        Returns
        -------
        self
            The fitted segmenter.
        """
        images, labels = self._check_fit_images_and_labels(X, y, lazy=True)
        rng = make_generator(self.random_state)
        self.unlabeled_ = self.unlabeled
        with set_default_n_jobs(self.n_jobs):
            images, labels = self._resample_samples(images, labels)
            examples = read_examples(images, labels, self.unlabeled, rng)
            check_complete_annotation(images, labels, self.unlabeled)
            grid = choose_working_grid(images, examples, self.scale)
            self.grid_ = grid._asdict()
            self.scale_ = grid.scale
            decoder = self._fit_network(examples, grid, rng)
            predictions, id_arrays = self._predict_windows(examples, rng)
            if not decoder.is_tissue and (criteria := detect_omissions(predictions, id_arrays)):
                examples = [self._unlabel_omissions(example, criteria) for example in examples]
                decoder = self._fit_network(examples, grid, rng)
                predictions, id_arrays = self._predict_windows(examples, rng)
            self.decoder_ = fit_decoder(decoder, predictions, id_arrays)._asdict()
        return self

    def _fit_network(
        self, examples: list[Example], grid: WorkingGrid, rng: np.random.Generator
    ) -> Decoder:
        """Set ``network_``, and return the decoder's parameters that the labels determine."""
        encoded = encode_examples(examples, grid)
        network = EquivariantUNet(
            self.transformations,
            effort=self.effort * _compute_effort_factor(encoded.class_counts),
            class_prior="labels",
            normalize=self.normalize,
            device=self.device,
            random_state=int(rng.integers(2**31)),
            verbose=self.verbose,
        )
        with skip_label_checks():
            network.fit(encoded.images, encoded.classes, encoded.weights)
        self.network_ = disable_progress(network)
        return Decoder(grid.is_planar, encoded.is_tissue, *encoded.min_core_sizes)

    def _predict_windows(
        self, examples: list[Example], rng: np.random.Generator
    ) -> tuple[list[Prediction], list[NDArray]]:
        """Return the predictions for random windows of ``examples``, and the ids in them."""
        grid = WorkingGrid(**self.grid_)
        pixel_count = max(_DECODER_PIXEL_COUNT * min(self.effort, 1), _MIN_DECODER_PIXEL_COUNT)
        windows = list(sample_windows(examples, pixel_count, rng))
        return (
            [self._predict_window(example.image, window) for example, window in windows],
            [grid.view_as_stack(example.ids[window]) for example, window in windows],
        )

    def _predict_window(self, image: Image, window: Region) -> Prediction:
        probabilities, pixel_lengths = self._run_network(image, image.spatial_shape)
        values = materialize_array(probabilities, region=window)
        stack = WorkingGrid(**self.grid_).view_as_stack(values)
        return Prediction(stack, self.network_.classes_, pixel_lengths)

    def _unlabel_omissions(self, example: Example, criteria: OmissionCriteria) -> Example:
        """Return ``example`` with its omitted objects unlabeled instead of background."""
        grid = WorkingGrid(**self.grid_)
        prediction = self._predict_window(example.image, make_full_region(example.ids.shape))
        ids = grid.view_as_stack(example.ids)
        ids = unlabel_omitted_objects(prediction, ids, criteria, grid.is_planar)
        return example._replace(ids=grid.view_as_image(ids))

    def predict(self, X: Samples) -> Any:
        """Return each pixel's object.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.

        Returns
        -------
        list or ndarray, as ``X`` is
            Per sample, uint32 ids from 1 without gaps, and 0 for the background. A Dask, Zarr or
            h5py array is segmented at once, block by block, and gives a Dask array.
        """
        return convert_to_input_container(X, self._predict_each(X, self._predict_ids))

    def predict_proba(self, X: Samples) -> Any:
        """Return each pixel's probabilities of background, object interior and object boundary.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.

        Returns
        -------
        list or ndarray, as ``X`` is
            Per sample, float32 of shape ``(*spatial, 3)``. A Dask, Zarr or h5py array gives a Dask
            array.
        """
        results = self._predict_each(X, self._predict_probabilities)
        return convert_to_input_container(X, results, channel_axis=-1)

    def score(self, X: Samples, y: Samples) -> float:
        """Return TP / (TP + FP + FN) over all objects, matched at an IoU above 0.5.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample.
        y : sequence of label images
            The true ids.

        Returns
        -------
        float
            From 0 to 1.
        """
        return metrics.instance_accuracy_scorer(self, X, y)

    def _predict_each(self, X: Samples, function: Callable[[Image], Array]) -> list[Array]:
        with set_default_n_jobs(self.n_jobs):
            images = [cache_image_reads(image) for image in self._check_images(X)]
            return map_samples(function, images, "Predicting", self.verbose)

    def _run_network(self, image: Image, shape: Sequence[int]) -> tuple[Array, tuple[float, ...]]:
        """Return the lazy class probabilities, in ``shape``, of an image at the fitted spacing.

        Also return the three lengths of their pixels, in working pixels and sections first.
        """
        grid = WorkingGrid(**self.grid_)
        working_image = grid.resize_image(image)
        network = self.network_
        if network.device != self.device:  # It may be set after fit.
            network = copy(network).set_params(device=self.device)
        probabilities = predict_lazy_probabilities(network, working_image).data
        pixel_lengths = grid.compute_pixel_lengths(working_image.spatial_shape, shape)
        return resize_array(probabilities, shape), pixel_lengths

    def _predict_probabilities(self, image: Image) -> Array:
        shape = image.spatial_shape
        probabilities, _ = self._run_network(self._resample_to_fitted_spacing(image), shape)
        channels = np.take(PROBABILITY_CHANNELS, self.network_.classes_)

        def sum_classes(block: NDArray) -> NDArray:
            result = np.zeros((*block.shape[:-1], PROBABILITY_COUNT), np.float32)
            for index, channel in enumerate(channels):
                result[..., channel] += block[..., index]
            return result

        result = map_overlap(sum_classes, probabilities, PROBABILITY_COUNT, (0,) * len(shape))
        return convert_to_input_backend(result, image, self.verbose)

    def _predict_ids(self, image: Image) -> Array:
        shape = image.spatial_shape
        probabilities, pixel_lengths = self._run_network(
            self._resample_to_fitted_spacing(image), shape
        )
        byte_count = math.prod(probabilities.shape) * probabilities.dtype.itemsize
        # Otherwise the network runs again on each block's halo.
        if not is_lazy(image.data) and byte_count <= get_working_memory() / 2:
            probabilities = materialize_array(probabilities, self.verbose, "Tiles")
        grid = WorkingGrid(**self.grid_)
        decoder = Decoder(**self.decoder_)
        classes = self.network_.classes_

        def label_block(block: NDArray) -> NDArray:
            ids = decoder.label_block(Prediction(grid.view_as_stack(block), classes, pixel_lengths))
            return grid.view_as_image(ids)

        block_shape, halo = choose_blocks(shape, grid.section_axis, pixel_lengths[-1])
        return label_blocks(
            label_block, probabilities, halo, block_shape, bytes_per_pixel=BLOCK_BYTES_PER_PIXEL
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _compute_effort_factor(class_counts: NDArray) -> float:
    """Return the network's ``effort`` at ``effort=1``, given the labeled pixels of each class."""
    pixel_counts, factors = np.transpose(_BUDGET_FACTORS)
    factor = np.interp(np.log(class_counts.sum()), np.log(pixel_counts), factors)
    return float(factor * math.sqrt(_BUDGETED_CLASS_COUNT / max(len(class_counts), 3)))
