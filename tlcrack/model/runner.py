"""The one way in which searches ask a model: generate, score and take gradients.

A search hands over whole token rows. The runner reads each shared prefix once, sizes the passes, sets the adapter's
strength and the precision, and stops at the deadline.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.tokens import Tokens
from tlcrack.model.adapted import in_float32
from tlcrack.model.anatomy import token_embedding
from tlcrack.model.exclusive import exclusive
from tlcrack.model.generate import Choose, greedy, in_batches, unroll
from tlcrack.model.kernels import Kernels, fast_linears
from tlcrack.model.lens import Model
from tlcrack.model.memory import cache_slots
from tlcrack.model.prefixes import PrefixCache, shared_prefixes
from tlcrack.model.registry import Strength, adapter_strength
from tlcrack.model.softtokens import SoftTokens
from tlcrack.model.switches import Tap
from tlcrack.model.tree import PAD, Paths, check_context, device_of, padded, slot_bytes

T = TypeVar("T")

_PASS_TOKENS = 512
"""New tokens in one pass on a CPU. This bounds the logits' memory, and the time by which a deadline is overshot."""
_ACCELERATOR_GAIN = 8
_ATTENDED_FOR_EACH = 8
"""Cached tokens that a pass may attend to, for each new token that it may hold. Each row's keys are copied."""
_CACHED_PASSES = 12
_WORTH_A_PASS = 48
"""A pass's fixed cost, in tokens."""


class OutOfTime(Exception):
    """The deadline has passed."""


class _AllSeen(Exception):
    """Ends a pass early."""


@dataclass(frozen=True)
class Scored:
    """A known answer, token by token."""

    logprob: Float[Tensor, " pos"]
    top: Int[Tensor, " pos"]
    """What the model would have said there."""


Process = Callable[[Tensor], Tensor]
"""A logits processor: from logits to log-probabilities."""


def log_softmax(logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch vocab"]:
    return logits.log_softmax(-1)


@dataclass
class Clock:
    """Counts a run's time and work, and ends it at the deadline."""

    seconds_allowed: float = math.inf
    started: float = field(default_factory=time.monotonic)
    work: int = 0
    """The tokens read, with each pass's fixed cost counted as tokens too."""
    on_pass: Callable[[], None] = lambda: None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def before_pass(self, module: object, args: tuple[Tensor, ...]) -> None:
        if self.seconds > self.seconds_allowed:
            raise OutOfTime
        self.work += args[0].shape[:2].numel() + _WORTH_A_PASS
        self.on_pass()


@contextmanager
def running(model: Model, clock: Clock | None = None) -> Iterator["Runner"]:
    """A float32 runner on the adapter as trained. Every pass through `model`, whoever makes it, goes by `clock`."""
    soft = SoftTokens(model)
    with ExitStack() as stack:
        stack.enter_context(exclusive(model))
        stack.enter_context(torch.no_grad())
        stack.enter_context(in_float32(model))
        stack.enter_context(soft.readable())
        stack.enter_context(model.blocks[0].register_forward_pre_hook((clock or Clock()).before_pass))
        yield Runner(model, soft, stack.enter_context(fast_linears(model)))


@dataclass(frozen=True, eq=False)
class Runner:
    """Made by `running`. Its cache holds while the model's hooks stay as they are: after a change, use `variant()`."""

    model: Model
    soft: SoftTokens = field(repr=False)
    kernels: Kernels = field(repr=False)
    strength: Strength | None = None
    """None leaves the adapter as the caller has set it."""
    dtype: torch.dtype = torch.float32

    def variant(self, *, strength: Strength | None = None, dtype: torch.dtype | None = None) -> "Runner":
        """A runner with an empty cache, and with what is given changed."""
        return replace(self, strength=self.strength if strength is None else strength, dtype=dtype or self.dtype)

    @cached_property
    def base(self) -> "Runner":
        """The same, with the adapter off."""
        return self.variant(strength=0.0)

    @cached_property
    def device(self) -> torch.device:
        return device_of(self.model)

    def next_logprobs(self, rows: Sequence[Tokens], process: Process = log_softmax) -> Float[Tensor, "batch vocab"]:
        """The distribution of the token after each row."""
        return torch.cat(self.map_logits(rows, [1] * len(rows), lambda index, logits: process(logits)))

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], process: Process = log_softmax
    ) -> list[Scored]:
        """Score each answer after its prompt."""

        def read(index: int, logits: Tensor) -> Scored:
            logprob = process(logits)
            return Scored(logprob[range(len(logprob)), answers[index]].cpu(), logprob.argmax(-1).cpu())

        rows = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers)]
        return self.map_logits(rows, [len(answer) for answer in answers], read)

    def map_logits(self, rows: Sequence[Tokens], keep: Sequence[int], read: Callable[[int, Tensor], T]) -> list[T]:
        """`read(index, logits)` for each row, with the logits at its last `keep[index]` places."""
        results: dict[int, T] = {}
        for indices, logits in self._passes(rows, keep):
            for index, own in zip(indices, logits.split([keep[index] for index in indices])):
                results[index] = read(index, own)
        return [results[index] for index in range(len(rows))]

    def generate(self, prompts: Sequence[Tokens], steps: int, stops: Tokens, choose: Choose = greedy) -> list[Tokens]:
        """Answer each prompt, for `steps` tokens or as many as the context holds. An answer keeps its end token."""
        limits.check_count("max_new_tokens", steps, limits.NEW_TOKENS)
        longest = max(map(len, prompts), default=0)
        check_context(self.model, longest + 1)
        steps = min(steps, self.model.cfg.n_ctx - longest)
        tree = self._cache.tree

        def run(rows: range) -> list[Tokens]:
            batch = [prompts[row] for row in rows]
            self._cache.make_room(len(batch) * steps)
            passes = list(self._passes(batch, [1] * len(batch), evict=False))
            order = torch.tensor([index for indices, _ in passes for index in indices]).argsort()
            logits = torch.cat([logits for _, logits in passes])[order]
            paths = self._padded_paths([self._cache.path(row) for row in batch])
            with tree.scratch(), self._set_up():
                return unroll(tree, logits[:, None], paths, torch.tensor(rows), steps=steps, stops=stops, choose=choose)

        size = max(1, min(self._cache.capacity // steps, self._rows_in_a_pass(1, longest + steps)))
        return [answer for batch in in_batches(run, len(prompts), size) for answer in batch]

    def gradient(
        self,
        prefixes: Sequence[Tokens],
        rows: Sequence[Tokens],
        keep: Sequence[int],
        gain: Callable[[int, Tensor], Tensor],
        vectors: Float[Tensor, "batch pos d_model"],
    ) -> Float[Tensor, "batch pos d_model"]:
        """The gradient of `gain(index, logits)` with respect to `vectors`, which stand between each prefix and its row.

        The logits are those of the last `keep[index]` places.
        """
        length = vectors.shape[1]

        def run(batch: range, past: list[list[int]]) -> Tensor:
            own = vectors[batch.start : batch.stop].detach().requires_grad_()
            kept = [keep[index] for index in batch]
            insert = token_embedding(self.model).register_forward_hook(
                lambda module, args, output: torch.cat([own.to(output), output.detach()[:, length:]], 1)
            )
            with insert, torch.enable_grad():
                logits, _ = self._read(past, [(0,) * length + rows[index] for index in batch], kept)
                total = torch.stack([gain(index, part) for index, part in zip(batch, logits.split(kept))]).sum()
                return torch.autograd.grad(total, own)[0]

        return torch.cat(self._after(prefixes, length + max(map(len, rows)), run))

    def watch(
        self,
        prefixes: Sequence[Tokens],
        rows: Sequence[Tokens],
        taps: Sequence[Tap],
        see: Callable[[int, Float[Tensor, "token d_in"]], Tensor],
    ) -> list[Tensor]:
        """For each tap, `see(its index, its input)` at all the tokens of `rows`, each of which follows its prefix.

        A pass ends as soon as every tap has been seen.
        """

        def run(batch: range, past: list[list[int]]) -> list[Tensor]:
            fresh = [rows[index] for index in batch]
            real = (padded(fresh, left=False) != PAD).to(self.device)
            seen: dict[int, Tensor] = {}

            def keep(index: int, inputs: Tensor) -> None:
                seen[index] = see(index, inputs.reshape(*real.shape, -1)[real].float())
                if len(seen) == len(taps):
                    raise _AllSeen

            with suppress(_AllSeen), ExitStack() as stack:
                for index, tap in enumerate(taps):
                    stack.enter_context(tap.watching(partial(keep, index)))
                self._read(past, fresh, [1] * len(fresh))
            return [seen[index] for index in range(len(taps))]

        return [torch.cat(parts) for parts in zip(*self._after(prefixes, max(map(len, rows)), run))]

    def embed(self, rows: Sequence[Tokens]) -> Float[Tensor, "batch pos d_model"]:
        """The vectors of rows of one length, as the first block receives them."""
        vectors: Tensor = token_embedding(self.model)(torch.tensor(rows, device=self.device))
        return vectors.float()

    @cached_property
    def _pass_tokens(self) -> int:
        return min(_PASS_TOKENS * (1 if self.device.type == "cpu" else _ACCELERATOR_GAIN), self._slots // 2)

    @cached_property
    def _slots(self) -> int:
        return cache_slots(slot_bytes(self.model), self.device)

    @cached_property
    def _cache(self) -> PrefixCache:
        return PrefixCache(self.model, min(_CACHED_PASSES * self._pass_tokens, self._slots))

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self.kernels, "dtype", self.kernels.dtype)
            self.kernels.dtype = self.dtype
            if self.strength is not None:
                stack.enter_context(adapter_strength(self.model, self.strength))
            yield

    def _after(self, prefixes: Sequence[Tokens], width: int, run: Callable[[range, list[list[int]]], T]) -> list[T]:
        """`run(batch, the slots of its prefixes)`, for batches of rows of `width` tokens that are not to be cached."""
        cache = self._cache

        def run_batch(batch: range) -> T:
            cache.make_room(len(batch) * width)
            own = [prefixes[index] for index in batch]
            self._prefill(own)
            paths = {prefix: cache.path(prefix) for prefix in set(own)}
            with cache.tree.scratch(), self._set_up():
                return run(batch, [paths[prefix] for prefix in own])

        size = self._rows_in_a_pass(width, max(map(len, prefixes)) + width)
        return list(in_batches(run_batch, len(prefixes), size))

    def _rows_in_a_pass(self, new: int, total: int) -> int:
        return max(1, min(self._pass_tokens // new, self._pass_tokens * _ATTENDED_FOR_EACH // total))

    def _passes(
        self, rows: Sequence[Tokens], keep: Sequence[int], evict: bool = True
    ) -> Iterator[tuple[list[int], Float[Tensor, "wanted vocab"]]]:
        """Read rows into the cache, a pass at a time. Gives each pass's row indices and logits."""
        cache = self._cache
        given = [row[: len(row) - count] for row, count in zip(rows, keep)]
        waiting = list(range(len(rows)))
        most = self._pass_tokens
        held: dict[int, list[int]] = {}
        while waiting:
            if evict:
                cache.make_room(most)
            if not (held and cache.children):
                self._prefill(self._worth_sharing([given[index] for index in waiting]))
                held = {index: cache.path(given[index]) for index in waiting}
                waiting.sort(key=lambda index: len(held[index]) - len(rows[index]))
            batch = self._fitting([(len(rows[index]) - len(held[index]), len(rows[index])) for index in waiting], most)
            indices = waiting[:batch]
            fresh = [rows[index][len(held[index]) :] for index in indices]
            try:
                with self._set_up():
                    logits, paths = self._read(
                        [held[index] for index in indices], fresh, [keep[index] for index in indices]
                    )
            except torch.OutOfMemoryError:
                if batch == 1:
                    raise
                most //= 2
                continue
            for index, slots in zip(indices, paths.tolist()):
                cache.add(rows[index], [slot for slot in slots if slot])
            waiting = waiting[batch:]
            yield indices, logits

    def _fitting(self, sizes: list[tuple[int, int]], most: int) -> int:
        """How many rows, given as new and total tokens with the most new first, go in the next pass."""
        width = sizes[0][0]
        longest = 0
        padding = 0
        for count, (new, total) in enumerate(sizes):
            longest = max(longest, total)
            padding += width - new
            too_large = (count + 1) * width > most or (count + 1) * longest > most * _ATTENDED_FOR_EACH
            if count and (too_large or padding > 2 * _WORTH_A_PASS):
                return count
        return len(sizes)

    def _worth_sharing(self, rows: list[Tokens]) -> list[Tokens]:
        """The prefixes to read first: those that rows share, if that saves a pass's worth, and pieces of long rows."""
        unread = [(row, len(row) - len(self._cache.path(row))) for row in rows]
        long = [row[: len(row) - self._pass_tokens] for row, count in unread if count > self._pass_tokens]
        shared = shared_prefixes([row for row, count in unread if count])
        costs = {row: len(row) - len(self._cache.path(row)) for row in set(shared)}
        saved = sum(costs[row] for row in shared) - sum(costs.values())
        return long + (shared if saved > _WORTH_A_PASS else [])

    def _prefill(self, rows: Sequence[Tokens]) -> None:
        unread = [row for row in dict.fromkeys(rows) if len(self._cache.path(row)) < len(row)]
        for _ in self._passes(unread, [1] * len(unread), evict=False):
            pass

    def _read(
        self, past: list[list[int]], fresh: list[Tokens], keep: list[int]
    ) -> tuple[Float[Tensor, "wanted vocab"], Paths]:
        """The past is padded on the left and the rest on the right, so no gap counts against a sliding window."""
        tokens = padded(fresh, left=False)
        ends = torch.tensor([len(row) for row in fresh])[:, None]
        places = torch.arange(tokens.shape[1])
        wanted = (places < ends) & (places >= ends - torch.tensor(keep)[:, None])
        return self._cache.tree.read(self._padded_paths(past) if any(past) else None, tokens, wanted)

    def _padded_paths(self, paths: list[list[int]]) -> Paths:
        return padded(paths, fill=0).to(self.device)
