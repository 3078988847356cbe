"""The one way in which searches ask a model: batches of token rows in, tensors out.

The engine reads each shared prefix once, sizes the passes, and sets the adapter's strength and the precision.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from itertools import accumulate
from typing import Concatenate

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.clock import Clock, count_pass, timed_by
from tlcrack.core.errors import is_out_of_memory
from tlcrack.core.tokens import Tokens, common_length
from tlcrack.engine.layers.adapted import in_float32
from tlcrack.engine.layers.kernels import Kernels, fast_linears, replaced_forward
from tlcrack.engine.layers.switches import Tap
from tlcrack.engine.models import sizes
from tlcrack.engine.models.exclusive import exclusive
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import Strength, adapter_strength
from tlcrack.engine.passes.anatomy import token_embedding
from tlcrack.engine.passes.generate import Choose, greedy, in_batches, unroll
from tlcrack.engine.passes.network import check_context, device_of
from tlcrack.engine.passes.plans import Plan, padded
from tlcrack.engine.passes.prefixes import PrefixCache
from tlcrack.engine.passes.shortcuts import fused_activations
from tlcrack.engine.passes.softtokens import SoftTokens
from tlcrack.engine.passes.store import slot_bytes

Process = Callable[[Tensor], Tensor]
"""A logits processor: from logits to log-probabilities."""
Read = Callable[[Float[Tensor, "place vocab"], Int[Tensor, " place"]], Tensor]
"""From some places' logits and their numbers to a result for each. The wanted places are numbered row after row."""

_USUAL_ANSWER = 24
"""Tokens. Room is planned for answers of this length, since few run on to the most that is allowed."""


class _AllSeen(Exception):
    """Ends a pass early."""


@dataclass(frozen=True)
class Scored:
    """A known answer, token by token."""

    logprob: Float[Tensor, " pos"]
    top: Int[Tensor, " pos"]
    """What the model would have said there."""


def log_softmax(logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch vocab"]:
    return logits.log_softmax(-1)


@contextmanager
def running(model: Model, clock: Clock | None = None) -> Iterator[Engine]:
    """A float32 engine on the adapter as trained. Every pass through `model`, whoever makes it, goes by `clock`."""
    soft = SoftTokens(model)
    with ExitStack() as stack:
        stack.enter_context(exclusive(model))
        stack.enter_context(torch.no_grad())
        stack.enter_context(in_float32(model))
        stack.enter_context(soft.readable())
        stack.enter_context(fused_activations(model))
        if clock:
            embedding = token_embedding(model)
            stack.enter_context(timed_by(clock))
            stack.enter_context(replaced_forward(embedding, partial(_counted, embedding.forward)))
        yield Engine(model, soft, stack.enter_context(fast_linears(model)))


def _counted(embed: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    count_pass(tokens.numel())
    return embed(tokens)


def _in_smaller_passes[**P, T](method: Callable[Concatenate[Engine, P], T]) -> Callable[Concatenate[Engine, P], T]:
    """Whenever memory runs out, the method starts again with passes of half the size."""

    @wraps(method)
    def retried(engine: Engine, /, *args: P.args, **options: P.kwargs) -> T:
        while True:
            try:
                return method(engine, *args, **options)
            except Exception as error:
                if not is_out_of_memory(error) or engine._cache.pass_tokens == 1:
                    raise
                engine._cache.pass_tokens //= 2

    return retried


@dataclass(frozen=True, eq=False)
class Engine:
    """Made by `running`. Its cache holds while the model's hooks stay as they are: after a change, use `variant()`."""

    model: Model
    soft: SoftTokens = field(repr=False)
    kernels: Kernels = field(repr=False)
    strength: Strength | None = None
    """None leaves the adapter as the caller has set it."""
    dtype: torch.dtype = torch.float32

    def variant(self, *, strength: Strength | None = None, dtype: torch.dtype | None = None) -> Engine:
        """An engine with an empty cache, and with what is given changed."""
        return replace(self, strength=self.strength if strength is None else strength, dtype=dtype or self.dtype)

    def searching_in(self, dtype: torch.dtype) -> Engine:
        """The engine that most passes from now on will go through."""
        self.kernels.expect(dtype)
        return self if dtype == self.dtype else self.variant(dtype=dtype)

    @cached_property
    def base(self) -> Engine:
        """The same, with the adapter off."""
        return self.variant(strength=0.0)

    @cached_property
    def device(self) -> torch.device:
        return device_of(self.model)

    def forget(self) -> None:
        """Give back the memory of its cache, and of its base's."""
        for engine in (self, self.base):
            engine._cache.forget()

    def next_logprobs(self, rows: Sequence[Tokens], process: Process = log_softmax) -> Float[Tensor, "batch vocab"]:
        """The distribution of the token after each row."""
        return self.reduce(rows, [1] * len(rows), lambda logits, places: process(logits))

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], process: Process = log_softmax
    ) -> list[Scored]:
        """Score each answer after its prompt."""
        said = torch.tensor([token for answer in answers for token in answer], device=self.device)

        def read(logits: Tensor, places: Tensor) -> Tensor:
            logprobs = process(logits)
            return torch.cat([logprobs.gather(1, said[places, None]), logprobs.argmax(1, keepdim=True)], 1)

        return [Scored(own[:, 0], own[:, 1].long()) for own in self.along(prompts, answers, read)]

    def along(self, prompts: Sequence[Tokens], answers: Sequence[Tokens], read: Read) -> list[Tensor]:
        """For each answer after its prompt, `read` of the logits before each of its tokens, on the CPU."""
        rows = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers)]
        keep = list(map(len, answers))
        return list(self.reduce(rows, keep, read).cpu().split(keep)) if rows else []

    def reduce(self, rows: Sequence[Tokens], keep: Sequence[int], read: Read) -> Tensor:
        """`read` of the logits at each row's last `keep` places, row after row. Few logits are held at once."""
        result = None
        total = sum(keep)
        for logits, places in self.logits(rows, keep):
            values = read(logits, places)
            if len(values) == total:
                result = values
            else:
                result = values.new_empty(total, *values.shape[1:]) if result is None else result
                result.index_copy_(0, places, values)
        self._rest()
        assert result is not None
        return result

    def logits(
        self, rows: Sequence[Tokens], keep: Sequence[int], evict: bool = True
    ) -> Iterator[tuple[Float[Tensor, "place vocab"], Int[Tensor, " place"]]]:
        """The logits at each row's last `keep` places with those places' numbers, a piece at a time.

        The numbers rise within a piece, and the pieces come in any order.
        """
        size = sizes.logit_rows(self.device)
        numbers = self._numbering(keep)
        passes = self._cache.passes(rows, keep, evict)
        while True:
            with self._set_up():
                indices, output = next(passes, ([], None))
            if output is None:
                return
            pieces = -(-len(output.states) // size)
            for places, own in zip(*(part.tensor_split(pieces) for part in numbers(indices).sort())):
                with self._set_up():
                    logits = output.logits(own)
                yield logits, places

    def generate(self, prompts: Sequence[Tokens], steps: int, stops: Tokens, choose: Choose = greedy) -> list[Tokens]:
        """Answer each prompt, for `steps` tokens or as many as the context holds. An answer keeps its end token."""
        limits.check_count("max_new_tokens", steps, limits.NEW_TOKENS)
        if not prompts:
            return []
        longest = max(map(len, prompts))
        check_context(self.model, longest + 1)
        steps = min(steps, self.model.cfg.n_ctx - longest)
        cache = self._cache
        slots = longest - common_length(min(prompts), max(prompts)) + min(steps, _USUAL_ANSWER)

        def run(rows: range) -> list[Tokens]:
            batch = [prompts[row] for row in rows]
            cache.make_room(len(batch) * slots, longest)
            pieces, places = zip(*self.logits(batch, [1] * len(batch), evict=False))
            logits = torch.cat(pieces)[torch.cat(places).argsort(), None]
            paths = padded(list(map(cache.path, batch)), fill=0)
            with cache.tree.scratch(), self._set_up():
                return unroll(cache.tree, logits, paths, torch.tensor(rows), steps=steps, stops=stops, choose=choose)

        size = max(1, min(sizes.OVERFLOW * cache.capacity // slots, sizes.logit_rows(self.device)))
        answers = [answer for batch in in_batches(run, len(prompts), size) for answer in batch]
        self._rest()
        return answers

    @_in_smaller_passes
    def gradient(
        self,
        prefixes: Sequence[Tokens],
        vectors: Float[Tensor, "batch pos d_model"],
        rows: Sequence[Tokens],
        keep: Sequence[int],
        gain: Read,
    ) -> Float[Tensor, "batch pos d_model"]:
        """The gradient of the sum of `gain` with respect to `vectors`, which stand between each prefix and its row.

        `gain` gets whole rows: the logits at the last `keep` places of each.
        """
        numbers = self._numbering(keep)
        most = min(self._cache.pass_tokens, sizes.gradient_tokens(self.device))
        with self._set_up(), self.soft.differentiable(vectors) as (leaf, ids):
            gradient = torch.zeros_like(leaf)
            for batch in self._cache.unremembered(prefixes, [own + row for own, row in zip(ids, rows)], most):
                with torch.enable_grad():
                    output, _ = self._cache.read(replace(batch, keep=[keep[index] for index in batch.indices]))
                    gradient += torch.autograd.grad(gain(output.logits(), numbers(batch.indices)).sum(), leaf)[0]
        return gradient

    @_in_smaller_passes
    def activations(
        self,
        prefixes: Sequence[Tokens],
        rows: Sequence[Tokens],
        taps: Sequence[Tap],
        see: Callable[[int, Float[Tensor, "token d_in"]], Tensor],
    ) -> list[Tensor]:
        """For each tap, `see(its index, its input)` at all the tokens of `rows`, each of which follows its prefix.

        `see` gets whole rows. A pass ends as soon as every tap has been seen.
        """
        numbers = self._numbering(list(map(len, rows)))
        results: dict[int, Tensor] = {}

        @contextmanager
        def watching(places: Tensor, plan: Plan) -> Iterator[None]:
            waiting = set(range(len(taps)))
            wanted = plan.wanted.to(self.device)

            def keep(index: int, inputs: Tensor) -> None:
                values = see(index, inputs.reshape(plan.tokens.numel(), -1)[wanted].float())
                if index not in results:
                    results[index] = values.new_empty(sum(map(len, rows)), *values.shape[1:])
                results[index][places] = values
                waiting.discard(index)
                if not waiting:
                    raise _AllSeen

            with ExitStack() as stack:
                for index, tap in enumerate(taps):
                    stack.enter_context(tap.watching(partial(keep, index)))
                yield

        with self._set_up():
            for batch in self._cache.unremembered(prefixes, rows, self._cache.pass_tokens):
                with suppress(_AllSeen):
                    self._cache.read(batch, during=partial(watching, numbers(batch.indices)))
        return [results[index] for index in range(len(taps))]

    def embed(self, rows: Sequence[Tokens]) -> Float[Tensor, "batch pos d_model"]:
        """The vectors of rows of one length, as the first block receives them."""
        vectors: Tensor = token_embedding(self.model)(torch.tensor(rows, device=self.device))
        return vectors.float()

    @cached_property
    def _cache(self) -> PrefixCache:
        size = sizes.cache_size(self.kernels.numbers, slot_bytes(self.model, self.dtype), self.device)
        return PrefixCache(self.model, *size, self.dtype)

    def _rest(self) -> None:
        """Beside a search in another type, an engine is seldom asked, and its cache would only take up memory."""
        if self.dtype != self.kernels.usual:
            self._cache.forget()

    def _numbering(self, keep: Sequence[int]) -> Callable[[list[int]], Int[Tensor, " place"]]:
        """From some rows' indices to the numbers of their wanted places."""
        ends = list(accumulate(keep))
        return lambda rows: torch.tensor(
            [place for row in rows for place in range(ends[row] - keep[row], ends[row])], device=self.device
        )

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self.kernels, "dtype", self.kernels.dtype)
            self.kernels.dtype = self.dtype
            if self.strength is not None:
                stack.enter_context(adapter_strength(self.model, self.strength))
            yield
