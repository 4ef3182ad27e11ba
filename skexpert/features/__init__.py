"""Per-pixel filters, pretrained features, whole-image descriptors and salient region detection."""

from ._gist import GistFeatures
from ._lines import line_filter_transform
from ._percentile import local_percentile
from ._pixel_features import FEATURE_NAMES, PixelFeatures
from ._pretrained._transformer import PretrainedFeatures
from ._pretrained._weights import PretrainedWeightsError
from ._salient import salient_regions

# Internal names, for the other packages.
# isort: split
from ._channel_names import get_channel_names as get_channel_names
from ._filter_types import FilterBlock as FilterBlock
from ._filter_types import compute_relative_spacing as compute_relative_spacing
from ._filter_types import pad_to_3d as pad_to_3d
from ._salient import ImagePyramid as ImagePyramid
from ._salient import find_salient_regions as find_salient_regions
from ._sift import SIFT_SIZE as SIFT_SIZE
from ._sift import compute_dense_sift as compute_dense_sift
from ._stencils import correlate_along_axis as correlate_along_axis
from ._stencils import correlate_separably as correlate_separably
from ._stencils import make_gaussian_kernel as make_gaussian_kernel

__all__ = [
    "FEATURE_NAMES",
    "GistFeatures",
    "PixelFeatures",
    "PretrainedFeatures",
    "PretrainedWeightsError",
    "line_filter_transform",
    "local_percentile",
    "salient_regions",
]
