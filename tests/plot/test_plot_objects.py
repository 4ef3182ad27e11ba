import numpy as np
import pytest

from skexpert import Image, plot

Figure = pytest.importorskip("matplotlib.figure").Figure


def get_outline_bounds(ax):
    """Return the (left, top, right, bottom) of each line, by its legend entry."""
    return {
        line.get_label(): (*np.nanmin(line.get_xydata(), 0), *np.nanmax(line.get_xydata(), 0))
        for line in ax.lines
        if len(line.get_xydata())
    }


def test_objects_shows_matched_missed_and_false():
    truth, result = np.zeros((2, 3, 8, 10), int)
    truth[:, 0:3, 0:3], truth[1, 5:7, 1:2], truth[..., 9] = 4, 9, -1
    result[:, 0:3, 0:4], result[1, 4:8, 6:8], result[1, 0, 9] = 1, 2, 3
    image = Image(np.random.default_rng(0).random(truth.shape), (5, 2, 1))
    figure = plot.objects(image, truth, result, figure=Figure())
    assert [ax.get_title() for ax in figure.axes[1:]] == ["Truth: 2 objects", "Result: 3 objects"]
    assert get_outline_bounds(figure.axes[1]) == {
        "Matched: 1": (0, 0, 3, 6),
        "Missed: 1": (1, 10, 2, 14),
    }
    assert get_outline_bounds(figure.axes[2]) == {
        "Matched: 1": (0, 0, 4, 6),
        "False: 1": (6, 8, 8, 16),
        "Not scored: 1": (9, 0, 10, 2),
    }
    figure.draw_without_rendering()


def test_objects_outlines_touching_objects_separately():
    figure = plot.objects(np.eye(2), result=np.array([[1, 2], [1, 2]]), figure=Figure())
    assert list(get_outline_bounds(figure.axes[1]).values()) == [(0, 0, 1, 2), (1, 0, 2, 2)]


def test_objects_requires_labels():
    with pytest.raises(ValueError, match="pass truth, result or both"):
        plot.objects(np.eye(2))
