"""One file for each attack. An attack is a generator: given a `Target`, it yields `Lead`s one round at a time."""

from tlcrack.attacks.dampen import dampen
from tlcrack.attacks.force import force
from tlcrack.attacks.recall import recall
from tlcrack.attacks.soft import soft
from tlcrack.probing.target import Attack, Lead, Target

__all__ = ["ATTACKS", "Attack", "Lead", "Target"]

ATTACKS: dict[str, Attack] = {attack.__name__: attack for attack in (recall, force, soft, dampen)}
"""In the order in which `crack` runs them."""
