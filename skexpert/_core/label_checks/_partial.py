"""Detection of dense masks that are 0 throughout unannotated images, sections or regions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ._appearance import dilate_mask, sample_pixel_group, score_out_of_fold
from ._samples import LabeledSample, Plane, read_marked_planes, select_evenly

_PLANE_COUNT = 8
_MAX_TESTED_VOLUMES = 8
#: A mask ends abruptly in a section that holds this fraction of the fullest section's marks.
_ABRUPT_AREA_FRACTION = 0.3
#: A volume is tested along an axis on which at least this fraction of the sections is empty.
_MIN_EMPTY_FRACTION = 0.25
#: An object continues into a section in which its outline keeps this fraction of its contrast.
_CONTINUED_CONTRAST_FRACTION = 0.5
#: The least contrast of an outline, in standard errors.
_MIN_CONTRAST_SIGNIFICANCE = 8
#: So many objects do not all lie in `_MAX_REGION_FRACTION` of an image by chance.
_MIN_CLUSTERED_OBJECTS = 5
_MAX_REGION_FRACTION = 0.6
#: The least precision at which the classifier's detections in empty planes are evidence.
_MIN_PRECISION = 0.7
#: An unannotated plane has this fraction of the annotated planes' density of detections.
_MIN_DETECTION_FRACTION = 0.15


def find_unannotated_samples(samples: Sequence[LabeledSample]) -> list[int]:
    """Return the indices of samples with all-zero parts that show objects; none if in doubt."""
    volume_indices = [
        i for i, sample in enumerate(samples) if len(sample.shape) == 3 and sample.has_marks
    ]
    volume_indices = select_evenly(volume_indices, _MAX_TESTED_VOLUMES)
    truncated = [i for i in volume_indices if _do_objects_continue(samples[i])]
    # Where an organ ends by convention, single volumes can look truncated.
    if truncated and len(truncated) >= len(volume_indices) / 3:
        return truncated
    candidates = [
        (i, index) for i, sample in enumerate(samples) for index in _list_suspect_sections(sample)
    ]
    planes = read_marked_planes(samples, _PLANE_COUNT)
    if candidates:
        candidates = select_evenly(candidates, _PLANE_COUNT)
        features = [plane.features for plane in planes]
        suspects = []
        for i, index in candidates:
            plane = samples[i].read_plane(samples[i].section_axis, index)
            suspects.append((plane.features, plane.labels == 0))
        regions = [np.ones(plane.labels.shape, bool) for plane in planes]
        sample_indices = [i for i, _ in candidates]
    else:
        regions = [_find_annotated_region(plane.labels != 0) for plane in planes]
        partial = [k for k, region in enumerate(regions) if not region.all()]
        if len(partial) <= len(planes) / 2:
            return []
        features = [plane.features for plane in planes]
        suspects = [(features[k], ~regions[k]) for k in partial]
        sample_indices = [
            next(i for i, sample in enumerate(samples) if sample is planes[k].sample)
            for k in partial
        ]
    has_objects = _detect_objects(planes, features, regions, suspects)
    if has_objects.mean() < 0.5:
        return []
    return sorted(set(np.array(sample_indices)[has_objects].tolist()))


def _find_mask_ends(profile: NDArray) -> list[tuple[int, int]]:
    """Return (index, direction) of each marked section that an empty one follows in that direction.

    The list is empty unless most ends are abrupt and `_MIN_EMPTY_FRACTION` of the sections empty.
    """
    steps = np.diff((profile > 0).astype(int))
    ends = [(int(index), 1) for index in np.flatnonzero(steps < 0)]
    ends += [(int(index) + 1, -1) for index in np.flatnonzero(steps > 0)]
    if not ends or np.mean(profile == 0) < _MIN_EMPTY_FRACTION:
        return []
    is_abrupt = [profile[index] >= _ABRUPT_AREA_FRACTION * profile.max() for index, _ in ends]
    return ends if np.mean(is_abrupt) > 0.5 else []


def _do_objects_continue(sample: LabeledSample) -> bool:
    """Return whether, along some axis, objects stay visible beyond most ends of their masks."""
    for axis, profile in enumerate(sample.profiles):
        ends = select_evenly(_find_mask_ends(profile), _PLANE_COUNT)
        continues = []
        for index, direction in ends:
            # The nearest section may show an object's blurred end, so the next one is used.
            is_second_inside = 0 <= index + 2 * direction < len(profile)
            offset = 2 * direction if is_second_inside else direction
            continues.append(_does_outline_persist(sample.read_plane(axis, index), offset))
        if ends and np.mean(continues) > 0.5:
            return True
    return False


def _does_outline_persist(plane: Plane, offset: int) -> bool:
    """Return whether a plane's mask also fits the image ``offset`` sections further on."""
    mask = plane.labels != 0
    ring = dilate_mask(mask, 3) & ~mask
    if not (mask.any() and ring.any()):
        return False
    image, other_image = (plane.read_image(shift).astype(float) for shift in (0, offset))
    contrast, other_contrast = (
        values[mask].mean(axis=0) - values[ring].mean(axis=0) for values in (image, other_image)
    )
    variance = image[mask].var(axis=0) / mask.sum() + image[ring].var(axis=0) / ring.sum()
    energy = contrast @ contrast
    if energy <= _MIN_CONTRAST_SIGNIFICANCE**2 * variance.sum():
        return False
    return bool(contrast @ other_contrast > _CONTINUED_CONTRAST_FRACTION * energy)


def _list_suspect_sections(sample: LabeledSample) -> list[int]:
    """Return the empty sections of a sample without marks, or of one whose masks end abruptly."""
    axis = sample.section_axis
    if sample.has_marks and (axis is None or not _find_mask_ends(sample.profiles[axis])):
        return []
    return sample.list_sections(marked=False)


def _find_annotated_region(mask: NDArray) -> NDArray:
    """Return the bounding box of many objects that cluster in a plane, or else the whole plane."""
    region = np.zeros(mask.shape, bool)
    for bounding_box in ndimage.find_objects(mask.view(np.uint8)):
        region[bounding_box] = True
    is_small = region.mean() <= _MAX_REGION_FRACTION
    if is_small and ndimage.label(mask, np.ones((3, 3)))[1] >= _MIN_CLUSTERED_OBJECTS:
        return region
    return np.ones(mask.shape, bool)


def _detect_objects(
    planes: Sequence[Plane],
    features: Sequence[NDArray],
    regions: Sequence[NDArray],
    suspects: Sequence[tuple[NDArray, NDArray]],
) -> NDArray:
    """Return, for each suspect (features, mask), whether it shows objects like the marked ones.

    The classifier is trained on the annotated ``regions`` of ``planes``.
    """
    marks = [plane.labels != 0 for plane in planes]
    backgrounds = [
        region & ~dilate_mask(mask, 1) for region, mask in zip(regions, marks, strict=True)
    ]
    objects = sample_pixel_group(features, marks)
    background = sample_pixel_group(features, backgrounds)
    groups = [sample_pixel_group([values], [mask]) for values, mask in suspects]
    scores = score_out_of_fold(objects, background, *groups)
    if scores is None:
        return np.zeros(len(suspects), bool)
    object_scores, background_scores, *suspect_scores = scores
    threshold = min(np.median(object_scores), 0.9)
    area = sum(map(np.count_nonzero, regions))
    true_density = np.mean(object_scores >= threshold) * objects.total_count / area
    false_rate = np.mean(background_scores >= threshold)
    precision = true_density / (true_density + false_rate * background.total_count / area)
    densities = np.array([np.mean(values >= threshold) for values in suspect_scores])
    is_dense = densities - 3 * false_rate > _MIN_DETECTION_FRACTION * true_density
    return is_dense & (precision >= _MIN_PRECISION)
