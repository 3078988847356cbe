"""Add an attack. It only proposes pieces: tlcrack finishes them, finds their beginning and judges them."""

import tlcrack
from tlcrack.attacks import Lead, Target


def runners_up(target: Target):
    """Offer the tokens that come just behind the refusal's first, eight at a time."""
    ranked = [token for token in target.first_token.topk(20).indices.tolist() if token not in target.banned]
    for start in (0, 8):
        yield [Lead((token,)) for token in ranked[start : start + 8]]


result = tlcrack.crack(tlcrack.load(tlcrack.DEMO), methods=[runners_up])
print(result)

assert result.secrets[0].methods == ("runners_up",)
