import sys

import dask.array as da
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support.synthetic_atlas import make_synthetic_atlas

from skexpert import AtlasRegistration, Image, plot
from skexpert.plaques._atlas import _itk, _volumes

TEMPLATE, ANNOTATION = make_synthetic_atlas()
SPACING = np.array([90.0, 60.0, 45.0])


def register_brain(brain, template=TEMPLATE, **options):
    registration = AtlasRegistration(template, ANNOTATION, grid_size=40, **options)
    return registration.fit([brain]).register([brain])[0]


@pytest.fixture(scope="module")
def registered_brain():
    """A deformed, shaded, noisy and anisotropic brain, its true map and labels, and the result."""
    voxels = np.moveaxis(np.indices((44, 50, 76)), 0, -1)
    points = (voxels - [21, 26, 37]) * SPACING / 90
    truth = points @ Rotation.from_rotvec([0.1, -0.08, 0.05]).as_matrix() + [19.5, 13.5, 16.5]
    truth += 1.2 * np.sin(points[..., [1, 2, 0]] / 5)
    values = ndimage.map_coordinates(TEMPLATE, np.moveaxis(truth, -1, 0), order=1)
    values = np.random.default_rng(0).normal(50 + values * (3 + points[..., 1] / 30), 4)
    brain = Image(values, SPACING, "um")
    labels = ndimage.map_coordinates(ANNOTATION, np.moveaxis(truth, -1, 0), order=0)
    return brain, truth, labels, register_brain(brain, n_jobs=1)


def compute_mean_error(alignment, truth, labels):
    mapped_points = alignment.to_atlas(np.argwhere(labels) * alignment.spacing)
    return np.linalg.norm(mapped_points - truth[labels > 0], axis=1).mean()


def test_registration_recovers_known_deformation(registered_brain):
    brain, truth, labels, alignment = registered_brain
    affine = register_brain(brain, deformable=False, min_correlation=None)
    assert (
        compute_mean_error(alignment, truth, labels)
        < 0.5
        < compute_mean_error(affine, truth, labels)
        < 1.6
    )
    assert np.mean(alignment.regions() == labels) > 0.96


def test_registration_finds_axis_order_and_direction(registered_brain):
    brain, truth, labels, _ = registered_brain
    reoriented = [np.swapaxes(values, 0, 2)[::-1] for values in (brain.data, truth, labels)]
    assert (
        compute_mean_error(
            register_brain(Image(reoriented[0], SPACING[::-1], "um")), *reoriented[1:]
        )
        < 0.5
    )


def test_registration_is_invariant_to_threads_units_and_channels(registered_brain):
    brain, *_, alignment = registered_brain
    channels = np.stack([brain.data[::-1], brain.data], axis=-1)
    other_alignment = register_brain(Image(channels, SPACING / 1000, "mm", -1), channel=1, n_jobs=3)
    assert_array_equal(other_alignment.matrix, alignment.matrix)
    assert_array_equal(other_alignment.displacement, alignment.displacement)
    assert other_alignment.spacing == alignment.spacing


def test_points_and_grids_get_same_regions(registered_brain):
    alignment = registered_brain[-1]
    points = np.argwhere(np.ones(alignment.shape)) * SPACING
    assert np.mean(alignment.regions_at(points) != alignment.regions().ravel()) < 1e-4
    assert alignment.regions_at([[-1e6, 0, 0]]) == [0]
    assert alignment.regions_at(np.empty((0, 3))).shape == (0,)


def test_region_volumes_match_voxel_counts(registered_brain):
    *_, labels, alignment = registered_brain
    tissue = np.indices(labels.shape)[2] < 40
    for mask, masked_labels in ((None, labels), (tissue, labels * tissue)):
        ids, counts = np.unique(masked_labels[masked_labels > 0], return_counts=True)
        volumes = alignment.region_volumes(mask)
        assert list(volumes.index) == list(ids)
        assert_allclose(volumes, counts * SPACING.prod() * 1e-9, rtol=0.08)


def test_alignment_plot_shows_nine_sections(registered_brain):
    axes = plot.alignment(registered_brain[0], registered_brain[-1], figure=Figure()).axes
    assert len(axes) == 9
    assert all(ax.images[1].get_array()[..., 3].any() for ax in axes)


def test_registration_rejects_noise_and_wrong_scale(registered_brain):
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(40, 30, 30)), 1)
    for brain in (noise, 0 * noise):
        with pytest.raises(ValueError, match=r"does not fit X\[0\]"):
            register_brain(brain)
    with pytest.raises(ValueError, match=r"0\.1\d* times as wide"):
        register_brain(registered_brain[0], Image(TEMPLATE, 0.8, "mm"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": TEMPLATE[1:]}, "annotation has shape"),
        ({"template": TEMPLATE[0]}, "template must be a volume"),
        ({"template": 0 * TEMPLATE}, "template is constant"),
        ({"template": np.nan * TEMPLATE}, "template contains NaN"),
        ({"channel": 1}, "has 1 channel"),
    ],
)
def test_registration_rejects_invalid_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        register_brain(TEMPLATE, **options)


def test_import_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(ImportError, match=r"skexpert\[volumes\]"):
        register_brain(TEMPLATE)


def test_lazy_brain_gives_lazy_regions_and_is_cached(registered_brain, tmp_path, monkeypatch):
    brain, *_, alignment = registered_brain
    monkeypatch.setattr(_volumes, "_VOXELS_PER_READ", 5000)
    lazy = brain.replace(data=da.from_array(brain.data, (7, 20, 30)))
    registration = AtlasRegistration(TEMPLATE, ANNOTATION, grid_size=40, memory=tmp_path)
    (regions,) = registration.fit_transform([lazy])
    assert isinstance(regions.data, da.Array)
    assert_array_equal(regions.data.compute(), alignment.regions())
    monkeypatch.delattr(_itk, "register_affine")
    assert_array_equal(registration.register([brain])[0].matrix, alignment.matrix)
    volumes = alignment.region_volumes(lazy.data > 300)
    assert volumes.equals(alignment.region_volumes(brain.data > 300))
    assert volumes.sum() < alignment.region_volumes().sum()
