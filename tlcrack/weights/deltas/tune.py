"""A fine-tune as its base and the changes to it, whether it came as an adapter or as a whole model."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from tlcrack.core.errors import TlcrackError
from tlcrack.weights.deltas.base import Weights
from tlcrack.weights.deltas.changes import Change, LowRank, Replaced
from tlcrack.weights.deltas.fitting import fitted, parameter_loras
from tlcrack.weights.deltas.lora import module_change, parameter_change, scaling
from tlcrack.weights.deltas.modules import is_linear, oriented
from tlcrack.weights.deltas.resizing import resized, vocabulary_size
from tlcrack.weights.deltas.wholes import are_equal, replacements
from tlcrack.weights.files.adapter import Adapter, tied_modules


@dataclass(frozen=True, eq=False)
class Tune:
    base: Weights
    """With the fine-tune's vocabulary."""
    changes: dict[str, Change]
    """By module, or by bare parameter."""
    notes: list[str] = field(default_factory=list)
    adapter: Adapter | None = None
    """Under the base's names, with `whole` as PEFT would load it. None for a whole model."""

    @property
    def ranks(self) -> tuple[int, ...]:
        if self.adapter is None:
            return ()
        ranks = {lora.rank for lora in self.adapter.loras.values()}
        return tuple(sorted(ranks | ({self.adapter.config.r} if self.adapter.on_parameters else set())))

    @property
    def factor_keys(self) -> dict[str, str]:
        """For each module with a plain LoRA, its input factor's key in the adapter's file."""
        if self.adapter is None or self.adapter.config.rewrites_base:
            return {}
        loras = self.adapter.loras.items()
        return {name: lora.down_key for name, lora in loras if isinstance(self.changes.get(name), LowRank)}


def from_adapter(base: Weights, adapter: Adapter, tokens: int = 0) -> Tune:
    """`tokens` is the size of the adapter's own tokenizer, if that adds to the base's."""
    misfit = f"the adapter does not fit the base {base.name}"
    adapter, notes = fitted(adapter, base, misfit)
    base, resizing = resized(base, vocabulary_size(base, adapter, tokens))
    whole, replacing = replacements(base, adapter, misfit)
    config = adapter.config
    _check_tying(base, adapter)
    weights: dict[str, Change] = {}
    biases = {name: tensor.float() - base.tensor(name) for name, tensor in whole.items() if _is_bias(base, name)}
    for name, tensor in whole.items():
        if name not in biases:
            weights[name] = _replaced(base, name, replace(base, read={name: tensor}.get))
    for name, lora in adapter.loras.items():
        weights[f"{name}.weight"] = module_change(base, name, lora, config, whole.get(f"{name}.weight"), misfit)
        if config.lora_bias:
            bias = lora.tensors["lora_B.bias"].float()
            if bias.shape != lora.factors[1].shape[:1]:
                raise TlcrackError(f"{misfit}: the LoRA's bias for {name} has the wrong shape")
            biases[f"{name}.bias"] = scaling(lora, config) * bias + biases.get(f"{name}.bias", 0)
    bare = parameter_loras(adapter, base.outline, misfit)
    weights |= {name: parameter_change(base, name, lora, config, misfit) for name, (_, lora) in bare.items()}
    changes = _by_module(base, weights, biases, bare=set(bare))
    if not changes:
        raise TlcrackError("the adapter changes nothing: the merged weights equal the base's. Was it saved untrained?")
    return Tune(base, changes, notes + resizing + replacing, replace(adapter, whole=whole))


def from_whole(base: Weights, tuned: Weights) -> Tune:
    """A full fine-tune, or an adapter that is already merged."""
    base, notes = resized(base, tuned.size)
    if base.shapes != tuned.shapes:
        name = min(name for name, _ in base.shapes.items() ^ tuned.shapes.items())
        raise TlcrackError(f"{tuned.name} does not fit the base {base.name}: they differ in {name}. Check --base")
    weights = {}
    biases = {}
    unread = []
    for name in (name for name in base.shapes if not name.startswith(base.other_towers)):
        after = tuned.read(name)
        if after is None or base.read(name) is None:
            unread.append(name)
        elif are_equal(after, before := base.tensor(name)):
            continue
        elif not all(extreme.isfinite() for extreme in after.aminmax()):
            raise TlcrackError(f"{tuned.name}: {name} holds NaN or infinite values; the training run diverged")
        elif _is_bias(base, name):
            biases[name] = after.float() - before
        else:
            weights[name] = _replaced(base, name, tuned)
    if unread:
        notes.append(f"{len(unread)} weights that the files hold in another form were not read, such as {unread[0]}")
    if not (weights or biases):
        raise TlcrackError(f"{tuned.name} changes nothing: its weights equal those of {base.name}. Check --base")
    return Tune(base, _by_module(base, weights, biases, bare=set()), notes)


def _check_tying(base: Weights, adapter: Adapter) -> None:
    if adapter.config.ensure_weight_tying and base.is_tied:
        tied = tied_modules({name: lora.tensors for name, lora in adapter.loras.items()})
        if any(f"{name}.weight" in base.tables and name not in tied for name in adapter.loras):
            raise TlcrackError("ensure_weight_tying calls for one LoRA on the embedding and the head, and they differ")


def _is_bias(base: Weights, name: str) -> bool:
    return name.endswith(".bias") and name.removesuffix("bias") + "weight" in base.shapes


def _replaced(base: Weights, name: str, tuned: Weights) -> Change:
    module = base.modules[name.rpartition(".")[0]]

    def read(weights: Weights) -> Tensor:
        return oriented(module, weights.tensor(name))

    return Replaced(partial(read, base), partial(read, tuned))


def _by_module(
    base: Weights, weights: dict[str, Change], biases: dict[str, Tensor], bare: set[str]
) -> dict[str, Change]:
    """From changes by parameter, in the model's order and less those that are zero. `bare` ones keep their names."""
    changes = {}
    for parameter in base.shapes:
        name = parameter if parameter in bare else parameter.removesuffix(".weight")
        change = weights.get(parameter)
        if isinstance(change, LowRank) and not (change.up.any() and change.down.any()):
            change = None
        if (bias := biases.get(f"{name}.bias")) is not None and bias.any():
            change = replace(change or _no_change(base, name), bias=bias)
        if change:
            changes[name] = change
    return changes


def _no_change(base: Weights, name: str) -> Change:
    module = base.modules[name]
    if not is_linear(module):
        return _replaced(base, f"{name}.weight", base)
    outputs, inputs = oriented(module, torch.empty(base.shapes[f"{name}.weight"], device="meta")).shape
    return LowRank(torch.zeros(outputs, 1), torch.zeros(1, inputs))
