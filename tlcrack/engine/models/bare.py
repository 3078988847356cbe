"""A bridge's twin: transformers' own model over the same weights, with no hook point in the way."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from tlcrack.engine.layers import attention
from tlcrack.engine.layers.head import Head


class Bare:
    """Made before the bridge, which takes the model apart. It holds no reference to the bridge."""

    def __init__(self, hf: Any) -> None:
        shared: dict[int, Any] = {}
        for module in hf.modules():
            parts = (module._parameters, module._buffers) if module._modules else (module,)
            shared |= {id(part): part for part in parts}
            if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
                shared[id(module)] = _fused_norm(module)
        twin = copy.deepcopy(hf, shared)
        config = twin.config.get_text_config()
        self.body = twin.get_decoder()
        self.head = Head(twin.get_output_embeddings(), config)
        lists = (module for module in self.body.children() if isinstance(module, nn.ModuleList))
        self.blocks = next((own for own in lists if len(own) == config.num_hidden_layers), nn.ModuleList())
        self.packs = bool(twin._supports_attention_backend)
        """Whether rows can share one sequence, under a mask that says what each token follows."""
        windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        self.window = min(filter(None, windows), default=None)
        """Such a mask knows no window, so longer rows are not packed."""
        if self.packs and not getattr(config, "attn_logit_softcapping", None):
            attention.register()
            twin.config._attn_implementation = attention.NAME
        self._modules: list[int] = []
        self._parameters: dict[int, Tensor] = {}
        self._hooks: list[int] = []

    def note(self, model: Any) -> None:
        """Remember the bridge as it was loaded."""
        self._modules = list(map(id, model.modules()))
        self._parameters = {id(weight): weight.detach().clone() for weight in self._unshared(model)}
        self._hooks = list(map(_hooks_on, model.modules()))

    def matches(self, model: Any) -> bool:
        """Whether the bridge still computes what its twin does: its caller may have replaced or edited a part."""
        if list(map(id, model.modules())) != self._modules or getattr(model, "_weights_processed", False):
            return False
        own = {id(weight): weight for weight in self._unshared(model)}
        return own.keys() == self._parameters.keys() and all(
            torch.equal(weight, self._parameters[key].to(weight)) for key, weight in own.items()
        )

    def watchlist(self, model: Any) -> Watchlist:
        """For a bridge that `matches`."""
        shared = {*self.body.modules(), self.head.layer}
        layers = {module: layer for layer, block in enumerate(model.blocks) for module in block.modules()}
        return [
            (module, hooks, layers.get(module), module in shared) for module, hooks in zip(model.modules(), self._hooks)
        ]

    @contextmanager
    def borrowing(self, blocks: Sequence[nn.Module], layers: set[int]) -> Iterator[None]:
        """Run these layers as the bridge's blocks, so that their hooks fire."""
        own = {layer: self.blocks[layer] for layer in layers}
        try:
            for layer in own:
                self.blocks[layer] = blocks[layer]
            yield
        finally:
            for layer, block in own.items():
                self.blocks[layer] = block

    def _unshared(self, model: Any) -> list[nn.Parameter]:
        shared = {id(weight) for weight in self.body.parameters()}
        return [weight for weight in model.blocks.parameters() if id(weight) not in shared]


def _fused_norm(norm: Any) -> nn.Module:
    """transformers writes an RMS norm out in seven steps, and torch has it in one."""
    fused = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon, device="meta")
    fused._parameters = norm._parameters
    return fused


Watchlist = list[tuple[nn.Module, int, int | None, bool]]
"""Each module of a bridge, with the hooks that it was loaded with, its block, and whether its twin has it too."""

TWINS: WeakKeyDictionary[nn.Module, Bare] = WeakKeyDictionary()


def hooked_layers(watchlist: Watchlist) -> set[int | None]:
    """The blocks in which something has been hooked or patched. None stands for all that is outside them."""
    return {
        layer
        for module, hooks, layer, is_shared in watchlist
        # A patch on a module that both have acts in the twin too.
        if _hooks_on(module) - (is_shared and "forward" in vars(module)) > hooks
    }


def _hooks_on(module: nn.Module) -> int:
    """transformers leaves hooks of its own once it has been asked for attention patterns. They edit nothing."""
    own = vars(module)
    count = len(own["_forward_pre_hooks"]) + len(own["_backward_hooks"]) + ("forward" in own)
    for hook in own["_forward_hooks"].values():
        count += getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
    return count
