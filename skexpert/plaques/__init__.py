"""Finding and measuring plaques in volumes of the brain."""

from ._analysis.atlas_files import Atlas, read_atlas
from ._analysis.pipeline import analyze_brain
from ._analysis.results import BrainAnalysis, tabulate_brains
from ._atlas._alignment import Alignment
from ._atlas._regions import measure_regions
from ._atlas._registration import AtlasRegistration
from ._atlas._structures import read_structures
from ._detection._detector import PlaqueDetector
from ._exceptions import TooFewPlaquesWarning

# Internal names, for the other packages.
# isort: split
from ._analysis.pipeline import extract_channels as extract_channels
from ._analysis.results import ALL_CHANNELS as ALL_CHANNELS
from ._atlas._regions import OUTSIDE_REGION_ID as OUTSIDE_REGION_ID
from ._atlas._regions import find_region_ids as find_region_ids
from ._filters import average_bins as average_bins
from ._units import MM3_PER_UM3 as MM3_PER_UM3
from ._units import compute_sphere_radius as compute_sphere_radius
from ._units import compute_sphere_volume as compute_sphere_volume
from ._units import get_spacing_um as get_spacing_um

__all__ = [
    "Alignment",
    "Atlas",
    "AtlasRegistration",
    "BrainAnalysis",
    "PlaqueDetector",
    "TooFewPlaquesWarning",
    "analyze_brain",
    "measure_regions",
    "read_atlas",
    "read_structures",
    "tabulate_brains",
]
