from skexpert import (
    ConvolutionalDecisionTreeClassifier,
    ConvolutionalForestClassifier,
    TIConvolutionalJungle,
    transformations,
)

INSTANCES = [
    ConvolutionalDecisionTreeClassifier(validation_fraction=None),
    TIConvolutionalJungle(growth="classes", validation_fraction=0.5),
    ConvolutionalForestClassifier(2, max_depth=3, window=None),
    ConvolutionalForestClassifier(2, max_depth=2),
    ConvolutionalForestClassifier(3, max_depth=2, member="tree", refine=5),
    transformations.Rotations(8),
    transformations.Reflections(),
    transformations.Shifts(1),
    transformations.Scales([0.8, 1.25]),
    transformations.Deformations(2, 1.0),
    transformations.Illumination([2]),
    transformations.Custom([]),
    transformations.Rotations(4) * transformations.Reflections(),
]
