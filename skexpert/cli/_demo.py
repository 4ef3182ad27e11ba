"""``skexpert demo``."""

import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import plot
from .._core.files import open_atomic_path
from .._core.image import Image
from ..datasets import make_sections
from ..io import write_image, write_labels
from ..metrics import compute_scores, f1_score
from ..persistence import save
from ..plot import import_matplotlib
from ..segmentation import ConvolutionalSegmenter, reset_runtime_params
from ._messages import escape_control_characters, log_info
from ._outputs import check_directory_output, check_outputs, ensure_parent_directory
from ._score import format_scores

_TRAINING_SECTION_COUNT = 8
_TEST_SECTION_COUNT = 4
_SECTION_SHAPE = (192, 192)
_SPACING_NM = (50, 4, 4)


def run_command(args: Namespace) -> None:
    """Train on some synthetic sections, score on the others, and plot the result."""
    check_directory_output(args, "a figure, three stacks and a model")
    figure_path = args.output / "demo.png"
    volume_path = args.output / "volume.tif"
    labels_path = args.output / "labels.tif"
    result_path = args.output / "result.tif"
    model_path = args.output / "model.skx"
    outputs = [figure_path, volume_path, labels_path, result_path, model_path]
    check_outputs(outputs, [], args.overwrite)

    split = _TRAINING_SECTION_COUNT
    section_count = split + _TEST_SECTION_COUNT
    volume, labels = make_sections(section_count, _SECTION_SHAPE, random_state=args.seed)
    training_stack = Image(volume[:split], _SPACING_NM, "nm")
    test_stack = Image(volume[split:], _SPACING_NM, "nm")
    truth = labels[split:]
    log_info(args, f"Learning membranes from {split} synthetic electron-microscopy sections.")
    model = ConvolutionalSegmenter(random_state=args.seed, verbose=int(not args.quiet))
    start_time = time.perf_counter()
    reset_runtime_params(model.fit([training_stack], [labels[:split]]))
    log_info(args, f"Trained in {time.perf_counter() - start_time:.0f} s.")

    (result,) = model.predict([test_stack])
    f1 = f1_score(truth, result.data)
    title = f"Membrane F1 on {_TEST_SECTION_COUNT} held-out synthetic sections: {f1:.3f}"
    scores = format_scores(compute_scores([truth], [result], membranes=True))

    ensure_parent_directory(figure_path)
    try:
        _write_figure(figure_path, title, model, test_stack, truth, result)
    except ImportError as error:
        log_info(args, f"The figure shows only the image, the truth and the result. {error}")
        masks = [np.where(membranes[0], 0, 255) for membranes in (truth, result.data)]
        write_image(figure_path, np.hstack([test_stack.data[0], *masks]).astype(np.uint8))
    write_image(volume_path, Image(volume, _SPACING_NM, "nm"))
    write_labels(labels_path, Image(labels, _SPACING_NM, "nm"))
    write_labels(result_path, result)
    save(model, model_path)
    print(f"{title}\n\n{scores}\n\nFigure: {escape_control_characters(str(figure_path))}")


def _write_figure(
    path: Path,
    title: str,
    model: ConvolutionalSegmenter,
    stack: Image,
    truth: NDArray,
    result: Image,
) -> None:
    """Plot the segmentation above the learned kernels, and save the figure."""
    figure = import_matplotlib("figure").Figure(figsize=(11, 7.6), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(4.3, 3.3))
    plot.segmentation(stack, truth, result, figure=top).suptitle(title)
    plot.kernels(model, figure=bottom)
    with open_atomic_path(path) as partial_path:
        figure.savefig(partial_path, dpi=120)
