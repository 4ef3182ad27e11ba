import numpy as np
import pytest

from skexpert.datasets import make_nuclei
from skexpert.objects import measure_objects


@pytest.mark.parametrize("shape", [(160, 200), (40, 50, 60)])
def test_make_nuclei_follows_parameters(shape):
    image, labels, kinds = make_nuclei(shape, radius=6, density=0.2, random_state=0)
    np.testing.assert_array_equal(
        image, make_nuclei(shape, radius=6, density=0.2, random_state=0)[0]
    )
    assert np.mean(labels > 0) == pytest.approx(0.2, abs=0.02)
    table = measure_objects(labels, image)
    assert table["label"].tolist() == list(range(1, len(kinds) + 1))
    inner = table.assign(kind=kinds).query("not touches_border")
    assert inner["equivalent_diameter_area"].median() == pytest.approx(12, rel=0.1)
    means = inner.groupby("kind")[["axis_major_length", "intensity_mean"]].mean()
    assert (means.loc[1] > 1.1 * means.loc[0]).all()
    assert image[labels == 0].mean() < means["intensity_mean"].min() / 2


@pytest.mark.parametrize("options", [{"shape": (5,)}, {"radius": 1}, {"density": 0.9}])
def test_make_nuclei_rejects_invalid_parameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_nuclei(**options)
