"""The layer arguments of the napari reader, which needs no window."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.foreign_files import make_noise

from skexpert._napari._reader import get_reader

components = pytest.importorskip("napari.components")


def test_each_series_is_layer_with_time_axis(tmp_path):
    path = str(tmp_path / "scan.ome.tif")
    data = make_noise(2, 3, 2, 8, 9)
    metadata = {"axes": "TCYX", "TimeIncrement": 30, "PhysicalSizeX": 2, "PhysicalSizeY": 4}
    with tifffile.TiffWriter(path) as writer:
        for series in data:
            writer.write(series, metadata=metadata)
    viewer = components.ViewerModel()
    for pixels, options, _ in get_reader(path)(path):
        viewer.add_image(pixels, **options)
    layer = viewer.layers["scan series 1 0"]
    assert_array_equal(np.asarray(layer.data), data[1, :, 0])
    assert (layer.axis_labels, layer.metadata) == (("t", "y", "x"), {"series": 1})
    assert layer.scale.tolist() == [30, 4, 2]
    assert list(map(str, layer.units)) == ["second", "micrometer", "micrometer"]
