"""Names of input channels."""

from collections.abc import Sequence


def get_channel_names(n_channels: int, input_features: Sequence[str] | None) -> list[str]:
    """Return ``input_features`` as strings, checking that there are ``n_channels`` of them.

    The default is "intensity" for one channel, and "channel0", "channel1", ... for several.
    """
    if input_features is None:
        return ["intensity"] if n_channels == 1 else [f"channel{i}" for i in range(n_channels)]
    if len(input_features) != n_channels:
        raise ValueError(
            f"input_features should have length equal to the number of channels, {n_channels}; "
            f"got {len(input_features)}."
        )
    return [str(name) for name in input_features]
