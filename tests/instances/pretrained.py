from support.tiny_backbone import TINY_BACKBONE

from skexpert.features import PretrainedFeatures

INSTANCES = [
    PretrainedFeatures(TINY_BACKBONE),
    PretrainedFeatures(TINY_BACKBONE, pooling="model", size=16),
]
