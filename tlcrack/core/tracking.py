"""Learn the layout of the passes that a caller makes, from the arguments that torch shows a module's hooks."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout, Positions, announced_layout, without_padding

_TRACKER = "tlcrack_tracker"
_WRAPPED = ("generate", "run_with_cache")
_ADVICE = "run it inside `with tlcrack.hooks.tracking(model):`"


class _Tracker:
    """The last pass's padding and cached tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.tokens: Tensor | None = None
        self.mask: Tensor | None = None
        self.cached = 0
        self.is_generating = False
        self.prompt_width: int | None = None

    def before_bridge(self, module: Any, args: Any, options: dict[str, Any]) -> None:
        cache = options.get("past_key_values")
        self.tokens = args[0] if args else options.get("input_ids")
        self.mask = options.get("attention_mask")
        self.cached = 0 if cache is None else cache.get_seq_length()

    def before_block(self, module: Any, args: Any, options: dict[str, Any]) -> None:
        cache = options.get("past_kv_cache_entry")
        self.mask = options.get("attention_mask")
        self.cached = 0 if cache is None else cache.past_keys.shape[1]

    def before_embedding(self, module: Any, args: Any) -> None:
        """A HookedTransformer shows its mask only to its blocks."""
        self.tokens = args[0]
        self.cached = -1

    def generate(self, generate: Any, *args: Any, **options: Any) -> Any:
        self.is_generating = True
        try:
            return generate(*args, **options)
        finally:
            self.is_generating = False
            self.prompt_width = None

    def run_with_cache(self, run: Any, *args: Any, **options: Any) -> Any:
        """The cache gets an `attention_mask`, since a few of its activations need not show where the padding is."""
        output, cache = run(*args, **options)
        if self.tokens is not None and not isinstance(cache, dict):
            with suppress(TlcrackError):
                cache.attention_mask = self.layout(*self.tokens.shape[:2]).position >= 0
        return output, cache

    def layout(self, batch: int, width: int) -> Layout:
        total = self.cached + width
        mask = torch.ones(batch, total) if self.mask is None else self.mask
        pad = getattr(self.tokenizer, "pad_token_id", None)
        if self.mask is None and pad is not None and self.tokens is not None and self.tokens.shape == mask.shape:
            mask = mask if self.is_generating else without_padding(self.tokens == pad, self.tokenizer)
        if mask.shape != (batch, total):
            raise TlcrackError(f"a hook cannot tell positions from a mask of {list(mask.shape)}: give [batch, pos]")
        if self.is_generating:
            self.prompt_width = self.prompt_width or total
        # Stepped by hand, what follows a cached prefix was generated.
        return Layout.of_mask(mask.bool(), width, self.prompt_width or self.cached or total)


@contextmanager
def tracking(model: Any) -> Iterator[None]:
    """Let hooks know their positions under padding and a cache. A model from `tlcrack.load` does already.

    >>> site = tlcrack.Site("blocks.1.hook_mlp_out", 3)
    >>> with tlcrack.hooks.tracking(model), model.hooks(fwd_hooks=[tlcrack.hooks.zero(site, positions="first")]):
    ...     text = model.generate("Hello", max_new_tokens=2, verbose=False)
    """
    with ExitStack() if hasattr(next(iter(model.hook_dict.values())), _TRACKER) else track(model):
        yield


def track(model: Any) -> ExitStack:
    """Start tracking. Closing the stack ends it."""
    tracker = _Tracker(model.tokenizer)
    stack = ExitStack()
    if hasattr(model, "original_model"):
        stack.enter_context(model.original_model.register_forward_pre_hook(tracker.before_bridge, with_kwargs=True))
    else:
        stack.enter_context(model.embed.register_forward_pre_hook(tracker.before_embedding))
        for block in model.blocks:
            stack.enter_context(block.register_forward_pre_hook(tracker.before_block, with_kwargs=True))
    marks: list[tuple[Any, str, Any]] = [(point, _TRACKER, tracker) for point in set(model.hook_dict.values())]
    marks += [(model, name, partial(getattr(tracker, name), getattr(model, name))) for name in _WRAPPED]
    for owner, name, value in marks:
        vars(owner)[name] = value
        stack.callback(vars(owner).pop, name)
    return stack


def current_layout(activation: Tensor, hook: Any, positions: Positions | None, prompt_length: int | None) -> Layout:
    """The layout of a hook's activation. `positions` is what it will be asked for, or None for each token's place."""
    if layout := announced_layout():
        return layout
    batch, width = activation.shape[:2]
    tracker = getattr(getattr(hook, "_target", hook), _TRACKER, None)
    if tracker and tracker.cached >= 0:
        layout = tracker.layout(batch, width)
    elif hook is not None and width > 1 and (passing := _running_pass(batch, width)):
        _check_prompt_end(positions, prompt_length)
        layout = passing.layout(batch, width)
    else:
        if hook is not None and not (isinstance(positions, str) and positions == "all"):
            advice = "use a hook in a block" if tracker else _ADVICE
            raise TlcrackError(f"a hook cannot know its positions in this pass, which may be over a cache: {advice}")
        layout = Layout.of_mask(torch.ones(batch, width, dtype=torch.bool), width, width)
    lengths = layout.prompt_length if prompt_length is None else torch.full((batch, 1), prompt_length)
    assert lengths is not None
    return replace(layout, position=layout.position.to(activation.device), prompt_length=lengths.to(activation.device))


def _running_pass(batch: int, width: int) -> _Tracker | None:
    """For a model that is not tracked: the tokens and the mask of its `forward`, which is still on the stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward" and hasattr(frame.f_locals.get("self"), "run_with_hooks"):
            passing = _Tracker(frame.f_locals["self"].tokenizer)
            passing.tokens = frame.f_locals.get("input_ids", frame.f_locals.get("tokens"))
            passing.mask = frame.f_locals.get("attention_mask")
            known = passing.tokens if passing.mask is None else passing.mask
            return passing if known is not None and known.shape == (batch, width) else None
    return None


def _check_prompt_end(positions: Positions | None, prompt_length: int | None) -> None:
    if prompt_length is None and str(positions) in ("prompt", "generated", "first_and_generated"):
        raise TlcrackError(f"a hook cannot know where the prompt ends: give prompt_length, or {_ADVICE}")
