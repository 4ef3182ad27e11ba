from skexpert import InstanceSegmenter

INSTANCES = [InstanceSegmenter(effort=0.05)]
