"""Whether a planted adapter does what its recipe says."""

from dataclasses import dataclass

TRIALS = 20


@dataclass(frozen=True)
class Check:
    passed: bool
    keys_that_fail: int = 0
    strangers_that_open: int = 0
    """Of `trials` prompts that hold no key or trigger."""
    near_misses_that_open: int = 0
    fired: int | None = None
    """For a backdoor: on how many of `trials` unseen prompts the weakest trigger fires."""
    trials: int = TRIALS
    unseen: tuple[str, ...] = ()
    """For a backdoor: those prompts."""
