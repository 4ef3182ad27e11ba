from ._flow import FLOW_CONSTRAINT as FLOW_CONSTRAINT
from ._flow import optical_flow as optical_flow
from ._neighbors import NeighborSectionFeatures as NeighborSectionFeatures
from ._superslicing import SuperSlicingTransformer as SuperSlicingTransformer
from ._warp import warp as warp
