"""Finding and outlining objects."""

from ._constellation._classifier import ConstellationClassifier
from ._organs._detector import MarginalSpaceDetector
from ._organs._meshes import Mesh
from ._organs._obj import write_meshes
from ._organs._pose import Pose
from ._organs._segmenter import ShapeModelSegmenter

# Internal names, for the other packages.
# isort: split
from ._constellation._model import enumerate_visibility_patterns as enumerate_visibility_patterns
from ._organs._pose import PoseBatch as PoseBatch
from ._organs._pose import apply_random_deformation as apply_random_deformation
from ._organs._pose import convert_to_rotation_matrices as convert_to_rotation_matrices
from ._organs._pose import count_rotation_angles as count_rotation_angles
from ._organs._pose import make_cartesian_grid as make_cartesian_grid
from ._organs._pose import make_cube_grid as make_cube_grid

__all__ = [
    "ConstellationClassifier",
    "MarginalSpaceDetector",
    "Mesh",
    "Pose",
    "ShapeModelSegmenter",
    "write_meshes",
]
