import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.synthetic_atlas import STRUCTURES, make_synthetic_atlas

from skexpert import PlaqueDetector
from skexpert.datasets import make_plaques
from skexpert.io import write_image
from skexpert.plaques import analyze_brain, read_atlas, tabulate_brains

VOLUME = make_plaques((16, 64, 64), n_channels=2, density=900, empty_space=False, random_state=0)[0]
DETECTOR = PlaqueDetector(threshold=0.5)


def test_analyze_brain_matches_detector_on_named_channel():
    volume = VOLUME.replace(channel_names=["auto", "stain"])
    analysis = analyze_brain(volume, DETECTOR, channels=["stain"], first_section=10)
    signal = VOLUME.result(VOLUME[..., 1])
    expected = PlaqueDetector(threshold=0.5).fit([signal]).measure([signal])
    assert analysis.counts["count"].tolist() == [len(expected)] == [analysis.labels.max()]
    assert len(expected) > 2
    assert_allclose(analysis.plaques["intensity_1"], expected["intensity_0"])
    assert_allclose(analysis.plaques["z"], expected["z"] + 10 * VOLUME.spacing[0])
    assert not hasattr(DETECTOR, "threshold_")


def test_analyze_brain_raises_or_records_errors():
    uncalibrated = VOLUME.replace(spacing=None)
    with pytest.raises(ValueError, match="no spacing"):
        analyze_brain(uncalibrated, DETECTOR)
    with pytest.raises(ValueError, match="must be an Image"):
        analyze_brain(VOLUME.data, DETECTOR)
    failed = analyze_brain(uncalibrated, DETECTOR, name="b", errors="record")
    plaques, counts = tabulate_brains([analyze_brain(VOLUME, DETECTOR, name="a"), failed])
    assert counts["brain"].tolist() == ["a", "a", "a", "b"]
    assert counts["count"][0] == len(plaques) > 2
    assert np.isclose(counts["plaque_volume_mm3"][0], plaques["volume_mm3"].sum())
    assert "no spacing" in counts["problem"][3]


def test_read_atlas_finds_and_validates_files(tmp_path):
    pytest.importorskip("SimpleITK")
    template, annotation = make_synthetic_atlas()
    write_image(tmp_path / "average_template.tif", template)
    write_image(tmp_path / "annotation_25.tif", annotation)
    STRUCTURES.to_csv(tmp_path / "structures.csv", index=False)
    atlas = read_atlas(tmp_path)
    assert_array_equal(atlas.template, template)
    assert_array_equal(atlas.annotation, annotation)
    assert set(atlas.structures["acronym"]) == set(STRUCTURES["acronym"])
    STRUCTURES[:-1].to_csv(tmp_path / "structures.csv", index=False)
    with pytest.raises(ValueError, match="512"):
        read_atlas(atlas.files)
