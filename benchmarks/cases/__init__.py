"""The cases of ``overview.py``."""

from . import (
    commands,
    export,
    functions,
    instance_segmenter,
    learners,
    many_files,
    object_commands,
    object_functions,
    objects,
    pretrained,
    read_only_formats,
    reports,
    segmenters,
    storage,
    transformers,
)

GROUPS = {
    "Segmenters": segmenters.CASES + instance_segmenter.CASES,
    "Classifiers and rankers": learners.CASES,
    "Transformers": transformers.CASES + pretrained.CASES,
    "Detectors": objects.CASES,
    "Pipelines": [
        *segmenters.PIPELINES,
        *instance_segmenter.PIPELINES,
        *learners.PIPELINES,
        *pretrained.PIPELINES,
    ],
    "Functions": functions.CASES + object_functions.CASES + reports.CASES + export.CASES,
    "Files and synthetic data": read_only_formats.CASES + storage.CASES,
    "Commands": commands.CASES + reports.COMMANDS + object_commands.CASES + export.COMMANDS,
    "Many small images": many_files.CASES,
}
