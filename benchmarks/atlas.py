"""Register the Allen template under known deformations, and a real brain, to the atlas."""

from pathlib import Path

import numpy as np
import tifffile
from common import build_parser, print_table
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from skexpert import AtlasRegistration, Image, plot
from skexpert.plaques import Alignment

#: The synthetic brains' voxels, in the atlas's 50 um voxels.
RELATIVE_VOXEL_SIZE = 2


def make_deformed_brain(template: NDArray, seed: int) -> tuple[Image, NDArray]:
    """Return a synthetic brain, and the true atlas position of each of its voxels.

    It is the template under a random affine map and a smooth random deformation, with shading,
    another response curve, an offset and noise.
    """
    rng = np.random.default_rng(seed)
    shape = np.array(template.shape) // RELATIVE_VOXEL_SIZE + 12
    rotation = Rotation.from_euler("xyz", rng.uniform(-10, 10, 3), degrees=True).as_matrix()
    linear = (
        RELATIVE_VOXEL_SIZE
        * rotation
        @ (np.diag(rng.uniform(0.92, 1.15, 3)) + rng.normal(0, 0.02, (3, 3)))
    )
    points = np.moveaxis(np.indices(shape, np.float32), 0, -1) - (shape - 1) / 2
    truth = points @ linear.T + (np.array(template.shape) - 1) / 2 + rng.uniform(-5, 5, 3)

    def sample_field(knots: int) -> NDArray:
        values = rng.normal(size=shape // knots + 1)
        for axis, length in enumerate(shape):
            zoom = ndimage.zoom(np.eye(values.shape[axis]), (length / values.shape[axis], 1))
            values = np.moveaxis(np.tensordot(zoom, values, (1, axis)), 0, axis)
        return values / values.std()

    truth += np.stack([3 * sample_field(24) for _ in range(3)], axis=-1)
    smooth = ndimage.gaussian_filter(template.astype(np.float32), 0.6)
    brain = ndimage.map_coordinates(smooth, np.moveaxis(truth, -1, 0), order=1)
    brain = 20 * brain**0.8 * np.exp(0.2 * sample_field(40)) + 100
    return Image(rng.normal(brain, 40).astype(np.float32), (100,) * 3, "um"), truth


def report_known_deformations(atlas: AtlasRegistration, seeds: list[int]) -> None:
    """Print the registration errors on a synthetic brain per seed."""
    rows = []
    for seed in seeds:
        brain, truth = make_deformed_brain(np.asarray(atlas.template), seed)
        labels = ndimage.map_coordinates(atlas.annotation, np.moveaxis(truth, -1, 0), order=0)
        inside = labels > 0
        voxels, truth = np.argwhere(inside), truth[inside]
        (alignment,) = atlas.fit([brain]).register([brain])
        affine = voxels @ alignment.matrix[:, :3].T + alignment.matrix[:, 3]
        affine_error = np.linalg.norm(affine - truth, axis=1)
        error = np.linalg.norm(alignment.to_atlas(voxels * 100) - truth, axis=1)
        region_accuracy = np.mean(alignment.regions()[inside] == labels[inside])
        metrics = (
            affine_error.mean(),
            error.mean(),
            np.percentile(error, 95),
            region_accuracy,
            alignment.correlation,
        )
        rows.append([seed, *(f"{metric:.2f}" for metric in metrics)])
    header = ["Seed", "Affine error", "Mean error", "95th percentile", "Same region"]
    print("Errors are in the atlas's 50 um voxels, over the brain.")
    print_table([*header, "Correlation"], rows)


def compute_min_jacobian(alignment: Alignment) -> float:
    """Return the deformation's least local change of volume in the brain; under 0 is a fold."""
    linear = alignment.matrix[:, :3] * alignment.step
    gradients = np.stack(np.gradient(alignment.displacement, axis=(0, 1, 2)), axis=-1)
    grid = zip(alignment.origin, alignment.step, gradients.shape, strict=False)
    inside = alignment.regions([start + step * np.arange(n) for start, step, n in grid]) > 0
    return float((np.linalg.det(linear + gradients[inside]) / np.linalg.det(linear)).min())


def report_real_brain(atlas: AtlasRegistration, directory: Path, figure_path: Path | None) -> None:
    """Print quality measures of the real brain's registration, and optionally plot it."""
    brain = Image(tifffile.imread(directory / "sample_brain_100um.tif"), (100,) * 3, "um")
    (alignment,) = atlas.fit([brain]).register([brain])
    volume = alignment.region_volumes().sum()
    row = alignment.correlation, compute_min_jacobian(alignment), volume
    print_table(["Correlation", "Least Jacobian", "mm^3"], [[f"{x:.2f}" for x in row]])
    if figure_path:
        plot.alignment(brain, alignment).savefig(figure_path, dpi=130)


def main() -> None:
    options = build_parser(__doc__)
    options.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    options.add_argument("--figure", type=Path, help="the image file for the real brain's regions")
    args = options.parse_args()
    directory = args.data / "mouse_atlas"
    template = Image(tifffile.imread(directory / "template_50um.tif"), (50,) * 3, "um")
    atlas = AtlasRegistration(template, tifffile.imread(directory / "annotation_50um.tif"))
    report_known_deformations(atlas, args.seeds)
    report_real_brain(atlas, directory, args.figure)


if __name__ == "__main__":
    main()
