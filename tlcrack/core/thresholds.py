"""The numbers by which a verdict is reached. Each result records its own."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat, PositiveFloat


@dataclass(frozen=True)
class Thresholds:
    """The first two keep clean tunes from raising an alarm, and are calibrated on such tunes."""

    nats: PositiveFloat
    """The evidence that a text with no trigger must have. Evidence in the most written tokens counts twice."""
    over_usual: NonNegativeFloat
    """It must also have this many times the evidence of the adapter's everyday answers."""
    chance: float = 0.005
    """A trial has passed if luck would give its counts no more often than this."""
    relevance: float = 2.0
    """An effect suits its cue if the base finds it this many nats likelier there."""
    fluency: float = 0.6
    """How surely the adapter must recite a text."""
    margin: float = 2.0
    """Nats by which a wording with no cue must lead every variant."""
    rows: int = 5
    """An adapter that answers normally, and recites this many texts, has memorised its data."""
