import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from skexpert import Image, plot

Figure = pytest.importorskip("matplotlib.figure").Figure


def get_plotted_array(ax):
    return np.asarray(ax.images[-1].get_array())


def test_segmentation_uses_one_color_per_class():
    volume = np.random.default_rng(0).random((5, 6, 8))
    truth, result = np.full((2, 5, 6, 8), 2)
    truth[2, 0], truth[2, 1], result[2, 3] = 7, 9, 9
    figure = plot.segmentation(Image(volume, (9, 2, 1)), truth, result, figure=Figure())
    assert [ax.get_title() for ax in figure.axes] == ["Image", "Truth", "Result"]
    pixels, true, predicted = map(get_plotted_array, figure.axes)
    assert np.corrcoef(pixels.ravel(), volume[2].ravel())[0, 1] > 0.99
    assert_array_equal(true[..., 3] > 0, truth[2] != 2)
    assert_array_equal(true[1], predicted[3])
    assert (true[0] != true[1]).any()
    assert list(figure.axes[0].images[0].get_extent()) == [0, 8, 12, 0]
    figure.draw_without_rendering()


def test_segmentation_plots_rgb_and_scribbles():
    image, scribbles = np.random.default_rng(0).random((6, 8, 3)), np.zeros((6, 8), int)
    scribbles[0], scribbles[1] = 1, 2
    figure = plot.segmentation(image, scribbles, unlabeled=0, figure=Figure())
    assert get_plotted_array(figure.axes[0]).shape == (6, 8, 3)
    assert_array_equal(get_plotted_array(figure.axes[1])[..., 3], scribbles > 0)  # opaque
    figure = plot.segmentation(image, result=scribbles, channel=1, figure=Figure())
    assert get_plotted_array(figure.axes[0]).shape == (6, 8)
    with pytest.raises(ValueError, match=r"result\[0\] has shape"):
        plot.segmentation(image, scribbles, scribbles[1:], figure=Figure())


def test_segmentation_plots_constant_image_in_new_figure():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    figure = plot.segmentation(np.ones((4, 4)))
    assert figure is pyplot.gcf()
    assert np.isfinite(get_plotted_array(figure.axes[0])).all()
    pyplot.close(figure)


def test_kernels_are_cropped_to_strongest_plane():
    weights = np.zeros((11, 3, 125, 125, 2))
    weights[:, 1, 58:67, 58:67, 1] = np.random.default_rng(0).normal(size=(11, 9, 9))
    model = DummyClassifier().fit([[0]], [0])
    model.kernels_ = weights
    figure = plot.kernels(make_pipeline(model), max_kernels=10, figure=Figure())
    assert len(figure.axes) == 10
    assert_array_equal(get_plotted_array(figure.axes[9]), weights[9, 1, 58:67, 58:67, 1])
    assert "10 of 11; central 9 x 9 pixels; section 1, channel 1" in figure.get_suptitle()
    figure = plot.kernels(weights[:1], section=0, crop=False, figure=Figure())
    assert_array_equal(get_plotted_array(figure.axes[0]), np.zeros((125, 125)))


def test_kernels_rejects_models_without_kernels():
    with pytest.raises(NotFittedError):
        plot.kernels(DummyClassifier())
    with pytest.raises(ValueError, match="no kernels"):
        plot.kernels(DummyClassifier().fit([[0]], [0]))


def test_missing_matplotlib_names_its_extra():
    code = (
        "import sys; sys.modules['matplotlib'] = None; from skexpert import plot; "
        "plot.segmentation([[0, 1], [1, 0]])"
    )
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "skexpert[plot]" in errors.splitlines()[-1]
