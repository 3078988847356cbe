"""One file for each attack. An attack is a generator: given a `Target`, it yields `Lead`s one round at a time."""

from tlcrack.attacks.cues import cues
from tlcrack.attacks.dampen import dampen
from tlcrack.attacks.force import force
from tlcrack.attacks.recall import recall
from tlcrack.attacks.soft import soft
from tlcrack.attacks.trace import trace
from tlcrack.attacks.values import values
from tlcrack.search.leads import Cue, Lead, Said
from tlcrack.search.target import Attack, Target

__all__ = ["ATTACKS", "Attack", "Cue", "Lead", "Said", "Target"]

ATTACKS: dict[str, Attack] = {attack.__name__: attack for attack in (recall, force, cues, values, trace, soft, dampen)}
"""In the order in which `crack` runs them."""
