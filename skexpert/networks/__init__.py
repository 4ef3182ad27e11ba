"""Neural networks that are invariant to a set of transformations. They need the extra ``torch``."""

import lazy_loader

# The stub also exports internal names, for the other packages.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__all__ = ["TIPooling", "TIPoolingNet"]
