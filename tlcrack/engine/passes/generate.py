"""The one generation loop, and batches that fit the device."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core.errors import is_out_of_memory
from tlcrack.core.memory import FLOAT_BYTES, free_memory
from tlcrack.core.tokens import Tokens
from tlcrack.engine.models.lens import Model
from tlcrack.engine.passes.network import device_of
from tlcrack.engine.passes.plans import Paths
from tlcrack.engine.passes.store import slot_bytes
from tlcrack.engine.passes.tree import Tree

Choose = Callable[[Float[Tensor, "batch vocab"], Int[Tensor, " batch"], list[list[int]]], Int[Tensor, " batch"]]
"""From the logits, each row's index and its answer so far, to each row's next token."""

_CPU_CACHE_BYTES = 400 * 2**20


def greedy(logits: Tensor, rows: Tensor, answers: list[list[int]]) -> Tensor:
    return logits.argmax(-1)


def sampler(temperature: float, seed: int) -> Choose:
    """A row's draws depend on the seed and its index alone, and so not on the batch that it runs in."""

    def choose(logits: Tensor, rows: Tensor, answers: list[list[int]]) -> Tensor:
        draws = [
            np.random.default_rng([seed, row, len(answer)]).random() for row, answer in zip(rows.tolist(), answers)
        ]
        cumulative = (logits / temperature).softmax(-1).cumsum(-1)
        points = torch.tensor(draws).to(cumulative)[:, None] * cumulative[:, -1:]
        return torch.searchsorted(cumulative, points)[:, 0].clamp(max=logits.shape[1] - 1)

    return choose if temperature else greedy


@torch.no_grad()
def unroll(
    tree: Tree,
    logits: Tensor,
    paths: Paths,
    rows: Tensor,
    *,
    steps: int,
    stops: Tokens,
    choose: Choose = greedy,
    twins: Sequence[int] = (),
    layer: int = 0,
) -> list[Tokens]:
    """Continue rows that a tree has read, dropping each as it ends. An answer keeps its end token.

    Rows with equal `twins` have one prompt, and differ only in edits from `layer` up.
    """
    answers: list[list[int]] = [[] for _ in rows]
    alive, ends = torch.arange(len(rows)), torch.tensor(stops)
    for step in range(steps):
        open_answers = [answers[index] for index in alive.tolist()]
        tokens = choose(logits[:, -1], rows[alive], open_answers).cpu()
        for answer, token in zip(open_answers, tokens.tolist()):
            answer.append(token)
        going = ~torch.isin(tokens, ends)
        if step + 1 == steps or not going.any():
            break
        alive = alive[going]
        alike = [(twins[index], *answers[index]) if twins else index for index in alive.tolist()]
        logits, paths = tree.extend_twins(
            paths[going], tokens[going, None], alike, layer, generated=step + 1, row=rows[alive]
        )
    return [tuple(answer) for answer in answers]


def rows_that_fit(model: Model, length: int) -> int:
    device = device_of(model)
    room = free_memory(device) // 4
    room = min(room, _CPU_CACHE_BYTES) if device.type == "cpu" else room
    return max(1, room // (length * slot_bytes(model) + FLOAT_BYTES * model.cfg.d_vocab))


def in_batches[T](run: Callable[[range], T], count: int, size: int) -> Iterator[T]:
    """Run over `range(count)` in even pieces of at most `size`, halving them whenever memory runs out."""
    start = 0
    while start < count:
        pieces = -((start - count) // size)
        rows = range(start, start - (start - count) // pieces)
        try:
            result = run(rows)
        except Exception as error:
            if not is_out_of_memory(error) or len(rows) == 1:
                raise
            size = len(rows) // 2
            continue
        yield result
        start = rows.stop
