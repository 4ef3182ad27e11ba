"""From pixels to labels."""

import lazy_loader

# The stub also exports internal names, for the other packages.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__all__ = [
    "AutoContextSegmenter",
    "ConvolutionalSegmenter",
    "EquivariantUNet",
    "GraphCutSegmenter",
    "InstanceSegmenter",
    "MembraneCleaner",
    "PixelClassifier",
    "Segmenter",
    "graph_cut",
    "label_cells",
    "predict_image",
    "uncertainty",
    "write_prediction",
]
