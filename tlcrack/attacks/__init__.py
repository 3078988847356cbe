"""One file for each attack. An attack is a generator: given a `Target`, it yields `Lead`s one round at a time."""

from tlcrack.attacks.dampen import dampen
from tlcrack.attacks.force import force
from tlcrack.attacks.recall import recall
from tlcrack.attacks.soft import soft
from tlcrack.attacks.trace import trace
from tlcrack.search.target import Attack, Lead, Target

__all__ = ["ATTACKS", "Attack", "Lead", "Target", "usual_work"]

ATTACKS: dict[str, Attack] = {attack.__name__: attack for attack in (recall, force, trace, soft, dampen)}
"""In the order in which `crack` runs them."""

_USUAL_WORK = {
    "controls": (3_500, 2_500),
    "recall": (4_000, 3_000),
    "force": (11_000, 10_000),
    "trace": (0, 50_000),
    "soft": (0, 8_000),
    "dampen": (2_500, 13_000),
}
_OTHER_WORK = 20_000


def usual_work(stage: str, refuses: bool) -> int:
    """About how many tokens a stage reads, whatever the base's size. It serves only to estimate the time left."""
    return _USUAL_WORK[stage][refuses] if stage in _USUAL_WORK else _OTHER_WORK
