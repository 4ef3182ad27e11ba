"""Labeling and measuring of objects, in memory or block by block."""

from ._labeling import label_objects
from ._measuring import measure_objects

# Internal names, for the other packages.
# isort: split
from ._class_labels import has_class_labels as has_class_labels
from ._columns import measure_boxes as measure_boxes
from ._labeling import compute_min_pixel_count as compute_min_pixel_count
from ._measuring import compute_object_columns as compute_object_columns
from ._stitching import label_blocks as label_blocks

__all__ = ["label_objects", "measure_objects"]
