"""The organ detector and segmenter, through their public interfaces."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import skexpert
from skexpert import Image, MarginalSpaceDetector, ShapeModelSegmenter
from skexpert.datasets import make_organs
from skexpert.detection import Pose, PoseBatch
from skexpert.detection._organs import _search
from skexpert.detection._organs._alignment import derive_poses
from skexpert.detection._organs._masks import read_masks
from skexpert.detection._organs._pose import compute_angles_between, compute_mean_rotation
from skexpert.detection._organs._scans import Scan
from skexpert.metrics import dice_score

THICK = {"shape": (16, 40, 44), "spacing": (7.5, 3, 3), "max_angle": 30}
FAST_PARAMS = {"effort": 0.001, "n_candidates": 5, "random_state": 0}


def add_affines(images):
    return [image.replace(affine=np.diag([*image.spacing, 1])) for image in images]


def reorient_image(image):
    """Return the same volume with its axes in another order and one flipped: a reflection."""
    affine = image.affine[:, [2, 0, 1, 3]] * [1, 1, -1, 1]
    affine[:3, 3] = image.affine[:3, 1] * (image.shape[1] - 1)
    spacing = np.take(image.spacing, [2, 0, 1])
    return Image(reorient_array(image.data), spacing, "mm", affine=affine)


def reorient_array(array):
    return np.asarray(array).transpose(2, 0, 1)[..., ::-1]


def compute_median_errors(predicted, truth):
    """Return the median errors in millimeters, degrees and fractions of the size."""
    predicted, truth = PoseBatch.from_poses(predicted), PoseBatch.from_poses(truth)
    return (
        np.median(np.linalg.norm(predicted.centers - truth.centers, axis=1)),
        np.median(np.degrees(compute_angles_between(predicted.rotations, truth.rotations))),
        np.median(np.abs(predicted.sizes / truth.sizes - 1)),
    )


def derive_mask_poses(labels, images):
    scans = [Scan(image, None, "X") for image in images]
    masks = read_masks(labels, scans, -1)
    return derive_poses(masks.object_masks, len(masks.parts), 1)


@pytest.fixture(scope="module")
def planes():
    return make_organs(30, (56, 64), random_state=0)


@pytest.fixture(scope="module")
def detector(planes):
    images, _, poses = planes
    return MarginalSpaceDetector(effort=0.12, random_state=0).fit(images[8:], poses[8:])


@pytest.fixture(scope="module")
def volumes():
    images, labels, poses = make_organs(13, **THICK, random_state=0)
    return add_affines(images), labels, poses


@pytest.fixture(scope="module")
def segmenter(volumes):
    images, labels, _ = volumes
    model = ShapeModelSegmenter(effort=0.06, n_vertices=300, n_candidates=20, random_state=0)
    return model.fit(images[3:], labels[3:])


def test_detector_learns_five_parameters_from_poses(detector, planes):
    images, labels, poses = planes
    shift, angle, size = compute_median_errors(detector.predict(images[:8]), poses[:8])
    assert shift < 3
    assert angle < 6
    assert size < 0.08
    assert -4 < detector.score(images[:4], poses[:4]) < 0
    assert -4 < detector.score(images[:4], labels[:4]) < 0


def test_detector_ignores_voxel_size_and_unit(detector):
    coarse = make_organs(3, (56, 64), random_state=1)[0]
    poses = detector.predict(coarse)
    fine = [
        Image(
            ndimage.zoom(x.data, (2, 3), order=1, grid_mode=True, mode="nearest"), (0.15, 0.1), "cm"
        )
        for x in coarse
    ]
    # The first voxel's center is nearer to the corner.
    moved = [Pose(p.center + np.array([0.75, 1]), p.rotation, p.size) for p in poses]
    shift, angle, size = compute_median_errors(detector.predict(fine), moved)
    assert shift < 1
    assert angle < 4
    assert size < 0.03


def test_detector_finds_no_pose_in_noise(detector, planes):
    images = [*planes[0][:8], Image(np.random.default_rng(0).random((56, 64)), 3)]
    with pytest.warns(UserWarning, match=r"X\[8\] shows no object") as caught:
        *others, empty = detector.predict(images)
    with pytest.warns(UserWarning, match=r"X\[0\] shows no object"):
        table = detector.measure(images[7:][::-1])
    assert len(caught) == 1
    assert all(pose.found and pose.match > 0.75 for pose in others)
    assert not empty.found
    assert np.isnan(empty.center).all()
    assert empty.match < 0.5
    assert 0 <= empty.score < min(pose.score for pose in others[:4]) / 2
    assert table["found"].tolist() == [False, True] == table["size_0"].notna().tolist()
    with pytest.warns(UserWarning, match=r"X\[0\] may not show"):
        (best_estimate,) = copy.copy(detector).set_params(min_match=0).predict(images[8:])
    assert best_estimate.found
    assert best_estimate.match == empty.match


def test_coarse_to_fine_search_matches_full_search(detector, planes, monkeypatch):
    model = copy.copy(detector).set_params(n_candidates=20)

    def centers():
        predicted = model.predict_candidates(planes[0][:5], "position")
        return [{tuple(pose.center) for pose in poses} for poses in predicted]

    expected = centers()
    monkeypatch.setattr(_search, "_MAX_FULL_SEARCH", 0)
    monkeypatch.setattr(_search, "_N_SEEDS", 30)
    assert centers() == expected


def test_stages_extend_only_survivors(detector, planes):
    model = copy.copy(detector).set_params(n_candidates=7)
    stages = [
        model.predict_candidates(planes[0][:1], s)[0] for s in ("position", "orientation", "size")
    ]
    for candidates in stages:
        scores = [pose.score for pose in candidates]
        assert len(scores) == 7
        assert scores == sorted(scores, reverse=True)
    positions, orientations, sizes = stages
    assert {tuple(p.center) for p in orientations} <= {tuple(p.center) for p in positions}
    assert len({tuple(p.size) for p in positions + orientations}) == 1

    def get_oriented_positions(poses):
        return {(*pose.center, *pose.rotation.ravel()) for pose in poses}

    assert get_oriented_positions(sizes) <= get_oriented_positions(orientations)
    with pytest.raises(ValueError, match="stage must be one of"):
        model.predict_candidates(planes[0][:1], "scale")


def test_max_angle_covers_unseen_orientations(planes):
    images, _, poses = make_organs(12, (56, 64), max_angle=0, random_state=2)
    model = MarginalSpaceDetector(max_angle=180, effort=0.12, random_state=0).fit(images, poses)
    shift, angle, _ = compute_median_errors(model.predict(planes[0][:7]), planes[2][:7])
    assert shift < 4
    assert angle < 8


@pytest.mark.parametrize("shape", [(48, 48), (38, 38, 38)])
def test_mask_poses_match_truth_up_to_one_rotation(shape):
    images, labels, poses = make_organs(8, shape, random_state=3)
    predicted, truth = derive_mask_poses(labels, images), PoseBatch.from_poses(poses)
    relative_rotations = truth.rotations.transpose(0, 2, 1) @ predicted.rotations
    assert (
        np.degrees(
            compute_angles_between(relative_rotations, compute_mean_rotation(relative_rotations))
        ).max()
        < 8
    )
    assert np.abs(predicted.centers - truth.centers).max() < 2
    assert_allclose(predicted.sizes.prod(axis=1), truth.sizes.prod(axis=1), rtol=0.12)


def test_ellipse_poses_have_smallest_rotation_and_true_diameters():
    angles = np.radians([-30, -10, 0, 20, 35])
    y, x = np.indices((70, 80)) - np.array([33, 41])[:, None, None]
    labels = [
        np.hypot((y * np.cos(a) + x * np.sin(a)) / 15, (x * np.cos(a) - y * np.sin(a)) / 28) < 1
        for a in angles
    ]
    predicted = derive_mask_poses(labels, [Image(label, 2) for label in labels])
    assert_allclose(np.arcsin(predicted.rotations[:, 1, 0]), angles, atol=0.04)
    assert (predicted.rotations[:, 0, 0] > 0).all()
    assert_allclose(predicted.sizes, [[60, 112]] * 5, rtol=0.02)
    assert_allclose(predicted.centers, [[66, 82]] * 5)


def test_segmenter_handles_thick_slices(segmenter, volumes):
    images, labels, poses = volumes
    assert (dice_score(labels[:3], segmenter.predict(images[:3]), average=None) > 0.75).all()
    assert segmenter.detector_.score(images[:3], poses[:3]) > -4
    assert segmenter.encloses_.tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 1]]
    assert segmenter.adjoins_.tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]


def test_segmenter_returns_background_without_object(segmenter, volumes):
    image = volumes[0][0]
    images = [image, image.replace(data=np.random.default_rng(0).random(image.shape))]
    results = []
    for method in (segmenter.predict, segmenter.predict_meshes, segmenter.predict_proba):
        with pytest.warns(UserWarning, match=r"X\[1\] shows no object"):
            results.append(method(images))
    labels, meshes, (_, probabilities) = results
    assert labels[0].any()
    assert labels[1].shape == image.shape
    assert not labels[1].any()
    assert list(meshes[0]) == [1, 2, 3]
    assert meshes[1] == {}
    assert_array_equal(probabilities, np.broadcast_to([1, 0, 0, 0], probabilities.shape))


def test_meshes_are_closed_and_hold_the_labels(segmenter, volumes):
    images = volumes[0][:1]
    (meshes,), (labels,) = segmenter.predict_meshes(images), segmenter.predict(images)
    for label, members in {1: [1], 2: [2, 3], 3: [3]}.items():
        vertices, faces = meshes[label]
        edges = set(zip(faces.ravel(), np.roll(faces, 1, axis=1).ravel(), strict=True))
        assert edges == {(b, a) for a, b in edges}
        assert 200 < len(vertices) < 450
        voxels = np.argwhere(np.isin(labels, members)) * THICK["spacing"]
        assert meshes[label].volume == pytest.approx(len(voxels) * 7.5 * 9, rel=0.15)
        assert_allclose(vertices.mean(axis=0), voxels.mean(axis=0), atol=5)


def test_zero_flexibility_keeps_shape_in_model(segmenter, volumes):
    mean, modes = segmenter.model_["mean"], segmenter.model_["modes"]
    # Each coordinate is a sum of the model's coordinates, whatever the pose.
    basis = np.column_stack([np.ones(len(mean)), mean, *modes])
    residuals = []
    for flexibility in (0, 1):
        model = copy.copy(segmenter).set_params(flexibility=flexibility)
        (meshes,) = model.predict_meshes(volumes[0][:1])
        vertices = np.concatenate([mesh.vertices for mesh in meshes.values()])
        residuals.append(np.abs(basis @ np.linalg.lstsq(basis, vertices)[0] - vertices).max())
    assert residuals[0] < 0.01
    assert residuals[1] > 0.5


def test_prediction_ignores_stored_axis_orientation(segmenter, volumes):
    image = volumes[0][0]
    both = [image, reorient_image(image)]
    first, second = segmenter.predict(both)
    assert np.mean(reorient_array(first) != second) < 1e-4
    first, second = (meshes[3].volume for meshes in segmenter.predict_meshes(both))
    assert second == pytest.approx(first, rel=1e-3)
    table = segmenter.detector_.measure(both)
    same = table[["world_x", "world_y", "world_z", "size_0", "size_1", "size_2"]].to_numpy()
    assert_allclose(same[0], same[1], atol=0.02)
    assert_allclose(table[["z", "y", "x"]].iloc[0], same[0, :3])
    assert table.axis_1_x[1] == pytest.approx(-table.axis_1_y[0], abs=1e-3)


def test_fit_ignores_stored_axis_orientation(volumes):
    images, labels, poses = (part[:3] for part in volumes)
    mixed = [*images[:2], reorient_image(images[2])]
    models = [
        ShapeModelSegmenter(n_vertices=60, **FAST_PARAMS).fit(X, y)
        for X, y in [(images, labels), (mixed, [*labels[:2], reorient_array(labels[2])])]
    ]
    assert_allclose(*(model.model_["mean"] for model in models), atol=1e-5)
    with pytest.raises(ValueError, match=r"y\[2\]'s axes are a reflection"):
        MarginalSpaceDetector(**FAST_PARAMS).fit(mixed, poses)


def test_saved_models_give_the_same_meshes_and_poses(segmenter, volumes, tmp_path):
    skexpert.save(segmenter, tmp_path / "model.skx")
    models, X = (segmenter, skexpert.load(tmp_path / "model.skx")), volumes[0][:1]
    assert_array_equal(*(model.predict_meshes(X)[0][2].vertices for model in models))
    assert_array_equal(*(model.detector_.predict(X) for model in models))


def test_grid_search_accepts_poses_as_targets(planes):
    images, _, poses = (part[:4] for part in planes)
    grid = {"refine": [False, True]}
    search = GridSearchCV(MarginalSpaceDetector(**FAST_PARAMS), grid, cv=2, error_score="raise")
    assert len(set(search.fit(images, poses).cv_results_["mean_test_score"])) == 2


@pytest.mark.parametrize("cls", [MarginalSpaceDetector, ShapeModelSegmenter])
def test_fit_rejects_invalid_training_data(cls, planes):
    (first, second), (mask, other) = planes[0][:2], planes[1][:2]
    scribbles = np.full(other.shape, -1)
    scribbles[0], scribbles[20] = 0, 1
    cases = {
        r"y\[1\] holds only the background": (second, 0 * other),
        r"y\[1\] leaves unlabeled .* scribbles are not enough": (second, scribbles),
        "Is it an image rather than labels": (second, (second.data * 200).round()),
        r"X\[1\] has no spacing": (second.data, other),
        r"X\[1\] has its spacing in 'pixel'": (second.replace(unit="pixel"), other),
        r"mm across, but the median is": (second.replace(unit="m"), other),
    }
    for message, (image, labels) in cases.items():
        with pytest.raises(ValueError, match=message):
            cls(**FAST_PARAMS).fit([first, image, first], [mask, labels, mask])


def test_segmenter_requires_every_part(planes):
    images, (first, second) = planes[0][:2], planes[1][:2]
    with pytest.raises(ValueError, match=r"y\[1\] lacks the label\(s\) \[1\]"):
        ShapeModelSegmenter(**FAST_PARAMS).fit(images, [first, second * (second > 1)])


def test_segmenter_fits_single_voxel_part_and_single_slice(planes):
    images = [Image(image.data[None], (8, 3, 3)) for image in planes[0][:3]]
    labels = [label[None].copy() for label in planes[1][:3]]
    for i, label in enumerate(labels):
        label[tuple(np.argwhere(label == 1)[9 * i])] = 4
    model = ShapeModelSegmenter(n_vertices=60, **FAST_PARAMS).fit(images, labels)
    assert all(np.isfinite(m.vertices).all() for m in model.predict_meshes(images)[0].values())


def test_predict_rejects_impossible_image_sizes(detector, segmenter, planes, volumes):
    for model, image in [(detector, planes[0][0]), (segmenter, volumes[0][0])]:
        cases = {
            r"X\[1\] has no spacing": image.data,
            r"X\[1\] spans .* but the object measures": image.replace(unit="um"),
            "too much to search": image.replace(unit="m"),
        }
        for message, other in cases.items():
            with pytest.raises(ValueError, match=message):
                model.predict([image, other])
    in_voxels = clone(detector).set_params(**FAST_PARAMS).fit([planes[0][0].data], planes[1][:1])
    with pytest.raises(ValueError, match="known only in voxels"):
        in_voxels.predict(planes[0][:1])


def test_fit_rejects_invalid_poses(planes):
    images, labels, poses = (part[:2] for part in planes)
    cases = {
        r"pass \[image\] and \[pose\]": poses[0],
        "but y holds 1": poses[:1],
        r"y\[1\] must be a Pose with 2 axes": [poses[0], labels[1]],
        r"outside X\[1\]": [poses[0], Pose((400, 9), np.eye(2), (70, 70))],
    }
    for message, y in cases.items():
        with pytest.raises(ValueError, match=message):
            MarginalSpaceDetector(**FAST_PARAMS).fit(images, y)
    for message, fields in {
        "center must be finite": ((np.nan, 0), np.eye(2), (1, 1)),
        "must have the shapes": ((0, 0), np.eye(3), (1, 1)),
        "perpendicular columns": ((0, 0), np.ones((2, 2)), (1, 1)),
        "size must be positive": ((0, 0), np.eye(2), (1, 0)),
    }.items():
        with pytest.raises(ValueError, match=message):
            Pose(*fields)
