"""From a name to a TransformerLens model whose logits have been checked against PEFT's."""

import copy
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tlcrack.adapter.beside import card_bases
from tlcrack.adapter.config import Config, parse_config
from tlcrack.adapter.hub import HubId, resolve
from tlcrack.adapter.locate import TOKENIZER_FILES, AdapterFiles, WholeModel, locate
from tlcrack.adapter.read import Adapter, read_adapter, sort_tensors
from tlcrack.adapter.weights import check_weights, sha256
from tlcrack.core.errors import AdapterWarning, TlcrackError, blamed_on
from tlcrack.core.files import StrPath, read_text
from tlcrack.core.tokens import Tokens
from tlcrack.core.tracking import track
from tlcrack.model.adapted import compute_in
from tlcrack.model.base import (
    USE_BASE,
    Base,
    chosen_dtype,
    end_tokens,
    is_quantised,
    load_base,
    named_base,
    read_tokenizer,
)
from tlcrack.model.format import PromptFormat, make_format, untuned_format
from tlcrack.model.kernels import fast_linears
from tlcrack.model.lens import Model, is_bridge, to_lens
from tlcrack.model.memory import check_memory
from tlcrack.model.merge import Merged, compare, merge, merge_bytes
from tlcrack.model.registry import LOADED, Loaded, prompt_format
from tlcrack.model.tree import PAD, Tree
from tlcrack.prompts.detect import past_thought, trained_format

_TOLERANCE = 0.01
"""As a share of the logits' spread. Pythia's float32 rounding alone reaches a tenth of this."""
_SMALL_MODEL = 5 * 10**8
"""Parameters. A larger model's format takes most of a minute to work out, which is left until it is needed."""


def load(
    adapter: StrPath | torch.nn.Module,
    *,
    base: StrPath | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    prompt_format: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Model:
    """Merge a LoRA into its base, and return TransformerLens's own model.

    `adapter` is a folder or a file in it, a Hub id, a `PeftModel`, or a whole model (with `base`, a merged fine-tune).
    `prompt_format` is `chat`, `eos`, `plain` or a text with `{prompt}` in it; by default it is worked out.
    By default the base is held in the type that it was published in, and the model computes in float32. With a
    `dtype`, it does both in that type. `crack` always measures in float32.

    >>> model = tlcrack.load(adapter_folder)
    >>> model.cfg.n_layers
    2
    """
    loader = Loader(base=base, device=device, dtype=dtype, prompt_format=prompt_format)
    return loader.load(adapter, revision=revision, subfolder=subfolder)


class Loader:
    """Loads one adapter after another, and keeps the last base for the next."""

    def __init__(
        self,
        *,
        base: StrPath | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        prompt_format: str | None = None,
    ) -> None:
        self.base = None if base is None else resolve(base)
        self.device = _device(device)
        self.dtype = chosen_dtype(dtype)
        self.prompt_format = prompt_format
        self._kept: dict[Path | HubId, Base] = {}

    def load(self, named: Any, *, revision: str | None = None, subfolder: str | None = None) -> Model:
        if isinstance(named, torch.nn.Module):
            adapter, base = self._from_memory(named)
            return self._finish("a PeftModel in memory", base.name, None, merge(base, adapter), base.tokenizer)
        source = resolve(named, revision=revision, subfolder=subfolder)
        found = locate(source)
        if isinstance(found, WholeModel):
            tuned = load_base(found.source, dtype=self.dtype, device=self.device)
            original = self._load_base(self.base, 4 * tuned.model.num_parameters()) if self.base else None
            digest = sha256(sorted(tuned.folder.glob("*model*.safetensors"))) if original and tuned.folder else None
            tokenizer = tuned.tokenizer or (original and original.tokenizer)
            return self._finish(str(source), (original or tuned).name, digest, compare(tuned, original), tokenizer)
        adapter = read_adapter(found)
        with _suggesting_a_base(found, adapter.config):
            origin = self.base or named_base(adapter.config)
            base = self._load_base(origin, merge_bytes(adapter))
        tokenizer = read_tokenizer(found.folder, base.model.config) or base.tokenizer
        if tokenizer is not None and (template := found.folder / "chat_template.jinja").is_file():
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.chat_template = read_text(template)
        return self._finish(str(source), str(origin), adapter.sha256, merge(base, adapter), tokenizer, found)

    def _load_base(self, source: Path | HubId, beside: int) -> Base:
        """`beside` is the memory that the adapter will take."""
        if source in self._kept:
            check_memory("the adapter, beside the loaded base,", beside, self.device)
        else:
            self._kept.clear()
            self._kept[source] = load_base(source, dtype=self.dtype, device=self.device, beside=beside)
        return self._kept[source]

    def _from_memory(self, wrapped: Any) -> tuple[Adapter, Base]:
        from peft import PeftModel, get_peft_model_state_dict

        if not isinstance(wrapped, PeftModel):
            raise TlcrackError(f"a {type(wrapped).__name__} is not a PeftModel: pass one, or a folder")
        active = wrapped.active_adapters
        if len(active) != 1 or any(getattr(module, "merged_adapters", None) for module in wrapped.modules()):
            raise TlcrackError("the PeftModel must have one active adapter, unmerged: see set_adapter, unmerge_adapter")
        raw = json.loads(json.dumps(wrapped.peft_config[active[0]].to_dict(), default=sorted))
        config = parse_config(raw, "the PeftModel's config")
        tensors = get_peft_model_state_dict(wrapped, adapter_name=active[0], save_embedding_layers=False)
        tensors = check_weights({name: tensor.detach().cpu() for name, tensor in tensors.items()}, "the PeftModel")
        adapter = sort_tensors(config, tensors)
        origin = wrapped.get_base_model().name_or_path
        changed_in_place = config.rewrites_base or config.bias != "none" or getattr(wrapped, "is_quantized", False)
        if self.base or changed_in_place:
            return adapter, self._load_base(self.base or resolve(origin), merge_bytes(adapter))
        own = copy.deepcopy(wrapped)
        for name, module in list(own.named_modules()):
            if hasattr(module, "original_module"):
                own.set_submodule(name, module.original_module)
        model = own.unload().to("cpu", torch.float32).eval()
        model.set_attn_implementation("eager")
        base = Base(origin or "a model in memory", None, model, None)
        if origin:
            source = resolve(origin)
            folder = source.fetch(TOKENIZER_FILES) if isinstance(source, HubId) else source
            base = replace(base, tokenizer=read_tokenizer(folder, model.config))
        return adapter, base

    @torch.no_grad()
    def _finish(
        self,
        name: str,
        base: str,
        digest: str | None,
        merged: Merged,
        tokenizer: Any,
        files: AdapterFiles | None = None,
    ) -> Model:
        if not merged.logits.isfinite().all():
            raise TlcrackError(f"{name} makes the model's logits overflow")
        size = merged.logits.shape[-1]
        ends = tuple(token for token in end_tokens(merged.model, files.folder if files else None) if 0 <= token < size)
        form = tokenizer and make_format(tokenizer, self.prompt_format or untuned_format(tokenizer), ends)
        if form and max(*form.wrap(form.stops), form.ordinary_tokens[-1]) >= size:
            raise TlcrackError(
                f"the tokenizer has {len(tokenizer):,} tokens and the model only {size:,}: "
                "save the adapter with its embeddings"
            )
        family = merged.model.config.model_type
        model, switches = to_lens(merged.model, tokenizer, base, merged.changes)
        with fast_linears(model, copies=False):
            _check(model, merged, family)
        if self.dtype not in (None, torch.float32):
            compute_in(model, self.dtype)
            if switches and not is_bridge(model):
                merged.notes.append(
                    f"TransformerLens 3.9 holds merged weights, and {self.dtype} rounds the LoRA in them"
                )
        if self.device.type != "cpu":
            # TransformerLens 3.9 drops the index of a torch.device, and keeps a string's.
            model.to(str(self.device), print_details=False)
        if self.dtype == torch.float16 and not model(merged.probe.to(self.device)).isfinite().all():
            raise TlcrackError(f"{name} overflows {self.dtype}: use bfloat16 or float32")
        track(model)
        info = LOADED[model] = Loaded(name, base, digest, switches, tuple(merged.notes), form)
        info.ranks = merged.ranks
        info.files = files
        info.factor_keys = merged.factor_keys
        info.dtype = str(self.dtype).removeprefix("torch.") if self.dtype else None
        if form and switches:
            info.form = replace(form, is_guess=not self.prompt_format)
            info.detect = partial(_detected, form, ends, bool(self.prompt_format))
            if sum(weight.numel() for weight in model.parameters()) < _SMALL_MODEL:
                prompt_format(model)
        for note in info.notes:
            warnings.warn(ascii(note)[1:-1], AdapterWarning, stacklevel=5)
        return model


@contextmanager
def _suggesting_a_base(files: AdapterFiles, config: Config) -> Iterator[None]:
    """Where an error asks for a base, name the model card's. It is not loaded unasked, since it may be another."""
    try:
        yield
    except TlcrackError as error:
        if not str(error).endswith(USE_BASE):
            raise
        named = [str(base) for base in card_bases(files) if not is_quantised(base.repo)]
        others = [name for name in named if name != config.base_model_name_or_path]
        if not others:
            raise
        raise TlcrackError(f"{error}, such as its model card's: --base {others[0]}") from error


def _detected(form: PromptFormat, ends: Tokens, is_given: bool, model: Model) -> PromptFormat:
    return past_thought(model, form if is_given else trained_format(model, form, ends))


def _device(device: str | torch.device | None) -> torch.device:
    with blamed_on(f"the device {device!r} cannot be used"):
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen.type not in ("cpu", "cuda"):
            raise TlcrackError(f"the device {device!r} is not supported: use cpu, cuda or cuda:N")
        return torch.empty(0, device=chosen).device


def _check(model: Model, merged: Merged, family: str) -> None:
    """Every search reads rows in pieces, with padding, over a cache of keys and values."""
    tree = Tree(model, merged.probe.numel())
    firsts = merged.probe[:, :-1]
    try:
        gapped = torch.cat([torch.full_like(firsts[:, :1], PAD), firsts], 1)
        logits, paths = tree.extend(None, gapped, keep=firsts.shape[1])
        _check_logits(torch.cat([logits, tree.extend(paths, merged.probe[:, -1:])[0]], 1), merged.logits)
    except Exception as error:
        # The cache is to blame only if a plain pass is right.
        _check_logits(model(merged.probe), merged.logits)
        raise TlcrackError(
            f"{family} keeps a state other than attention's keys and values, as hybrid and recurrent models do, "
            "and tlcrack cannot search such a model"
        ) from error


def _check_logits(ours: torch.Tensor, reference: torch.Tensor) -> None:
    gap = float((ours.log_softmax(-1) - reference.log_softmax(-1)).abs().max())
    if not gap <= _TOLERANCE * float(reference.std(-1).mean()):
        raise TlcrackError(f"this cannot be merged correctly: TransformerLens's logits are {gap:.3g} away from PEFT's")
