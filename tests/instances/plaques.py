from skexpert import PlaqueDetector

_SMALL_VOLUME_PARAMS = {"spacing": (12, 8, 8), "min_radius": 5}

INSTANCES = [
    PlaqueDetector(threshold=0.1, significance=0, percentiles=(40, 50), **_SMALL_VOLUME_PARAMS),
    # The checks' blobs have no volume to be tuned to, so this one must find no candidates.
    PlaqueDetector(significance=100, **_SMALL_VOLUME_PARAMS),
    PlaqueDetector(
        threshold=0.2, significance=0, background="mixture", split=False, **_SMALL_VOLUME_PARAMS
    ),
]
