from support.synthetic_atlas import make_synthetic_atlas

from skexpert import AtlasRegistration

INSTANCES = [
    AtlasRegistration(
        *make_synthetic_atlas((6, 12, 12)), grid_size=8, reorient=False, min_correlation=None
    )
]
