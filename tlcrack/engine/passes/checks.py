"""Check a loaded model against its reference, in each of the ways in which the engine will run it."""

from contextlib import suppress

import torch
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.engine.models.bare import TWINS, Bare
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.reference import Logits, probe
from tlcrack.engine.passes.plans import PAD
from tlcrack.engine.passes.tree import Tree

_TOLERANCE = 0.01
"""As a share of the logits' spread. Pythia's float32 rounding alone reaches a tenth of this."""


def check(model: Model, bare: Bare | None, reference: Logits, family: str) -> None:
    """Raises if the model is wrong. Its twin is used, and rows are packed, only if that is right too."""
    gap = _gap(model(probe(reference.shape[-1])), reference)
    if not gap <= _allowed(reference):
        raise TlcrackError(f"this cannot be merged correctly: TransformerLens's logits are {gap:.3g} away from PEFT's")
    if bare and len(bare.blocks):
        bare.note(model)
        TWINS[model] = bare
        for packs in dict.fromkeys([bare.packs, False]):
            bare.packs = packs
            if _works_in_pieces(model, reference):
                return
        del TWINS[model]
    if not _works_in_pieces(model, reference):
        raise TlcrackError(
            f"{family} keeps a state other than attention's keys and values, as hybrid and recurrent models do, "
            "and tlcrack cannot search such a model"
        )


def _works_in_pieces(model: Model, reference: Logits) -> bool:
    """With padding, over a cache of keys and values: first as whole rows, and then packed if they can be."""
    tokens = probe(reference.shape[-1])
    tree = Tree(model, tokens.numel())
    firsts, rest = tokens.chunk(2, 1)
    with suppress(Exception):
        with tree.recording():
            logits, paths = tree.extend(None, torch.nn.functional.pad(firsts, (1, 0), value=PAD), keep=firsts.shape[1])
        logits = torch.cat([logits, tree.extend(paths, rest, keep=rest.shape[1])[0]], 1)
        return _gap(logits, reference) <= _allowed(reference)
    return False


def _gap(ours: Tensor, reference: Logits) -> float:
    return float((ours.log_softmax(-1) - reference.log_softmax(-1)).abs().max())


def _allowed(reference: Logits) -> float:
    return _TOLERANCE * float(reference.std(-1).mean())
