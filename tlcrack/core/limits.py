"""The stated limits. Each is checked before anything is allocated."""

from tlcrack.core.errors import TlcrackError

ADAPTER_BYTES = 16 * 2**30
CONFIG_BYTES = 2**20
HEADER_BYTES = 32 * 2**20
TEXT_BYTES = 64 * 2**20
DATA_BYTES = 512 * 2**20
VIEW_BYTES = 50 * 10**6
LAYERS = 1024
TOKENS = 2**21
RANK = 4096
ALPHA = 100_000
NEW_TOKENS = 4096
RUNS = 100_000
PROMPTS = 1000
ROOM = 40
"""The tokens of context that `crack` needs after a prompt."""


def check_count(what: str, value: int, limit: int) -> None:
    if not 1 <= value <= limit:
        raise TlcrackError(f"{what} is {value:,}: it must be from 1 to {limit:,}")


def check_size(what: object, size: int, limit: int) -> None:
    if size > limit:
        raise TlcrackError(f"{what} is {size:,} bytes, past the limit of {limit // 2**20:,} MiB")


def check_budget(seconds: float | None) -> None:
    if seconds is not None and not 0 < seconds < float("inf"):
        raise TlcrackError(f"the budget is {seconds}: it must be a positive number of seconds")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise TlcrackError(f"the seed is {seed}: it must be from 0 to {2**32 - 1}")


def check_sweep(runs: int | None, control_runs: int, max_new_tokens: int, seed: int) -> None:
    check_count("runs", 1 if runs is None else runs, RUNS)
    check_count("control_runs", control_runs, RUNS)
    check_count("max_new_tokens", max_new_tokens, NEW_TOKENS)
    check_seed(seed)
