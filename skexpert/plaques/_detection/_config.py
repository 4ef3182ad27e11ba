"""The detector's parameters, grouped by the steps that they affect. Lengths are in micrometers."""

from dataclasses import dataclass

#: The standard deviation of the denoising Gaussian, in plaque radii.
SMOOTHING_SIGMA = 0.2
#: In micrometers. Texture, vessels and margins of empty space do not grow with the plaques, so the
#: lengths that describe them are proportional to the plaque radius only up to this value.
_MAX_STRUCTURE_SCALE = 25.0


@dataclass(frozen=True)
class CandidateConfig:
    """The parameters that determine the candidates."""

    radius: float
    background: str
    background_radius: float
    percentiles: tuple[float, float]
    significance: float
    min_radius: float
    empty_level: str | float | None

    @property
    def structure_scale(self) -> float:
        """The unit of length for the tissue's own structures: ``radius``, up to a limit."""
        return min(self.radius, _MAX_STRUCTURE_SCALE)


@dataclass(frozen=True)
class OutlineConfig:
    """The parameters that convert candidates to plaques."""

    #: NaN to outline each plaque at half its maximum.
    threshold: float
    #: The cost of a square micrometer of surface, in log odds times cubic micrometers.
    surface_cost: float
    min_radius: float
    split: bool
