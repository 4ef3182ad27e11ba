"""Methods for stacks whose sections are much thicker than their pixels are wide."""

import lazy_loader

# The stub also exports internal names, for the other packages.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__all__ = ["NeighborSectionFeatures", "SuperSlicingTransformer", "optical_flow", "warp"]
