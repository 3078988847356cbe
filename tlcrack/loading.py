"""From a name to a TransformerLens model whose logits have been checked against PEFT's."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tlcrack.core.devices import chosen_device, chosen_dtype
from tlcrack.core.errors import TlcrackError, warn_of
from tlcrack.core.files import StrPath, read_text
from tlcrack.core.memory import CPU, FLOAT_BYTES, check_memory, release_memory
from tlcrack.core.tracking import track
from tlcrack.engine.formats.format import PromptFormat, make_format, untuned_format
from tlcrack.engine.layers.adapted import compute_in
from tlcrack.engine.layers.kernels import fast_linears
from tlcrack.engine.models.bare import Bare
from tlcrack.engine.models.base import Base, load_base
from tlcrack.engine.models.lens import Model, add_hook_points, builds_bridges, is_bridge, refuse_processing, to_lens
from tlcrack.engine.models.reference import Logits, own_logits, peft_logits, probe
from tlcrack.engine.models.registry import LOADED, Loaded, prompt_format
from tlcrack.engine.passes.checks import check
from tlcrack.prompts.detect import past_thought, trained_format
from tlcrack.weights.comparing import comparison
from tlcrack.weights.deltas.tune import Tune, from_adapter, from_whole
from tlcrack.weights.deltas.versions import changes_between, no_changes
from tlcrack.weights.files.adapter import Adapter, read_adapter, sort_tensors
from tlcrack.weights.files.checkpoint import weights_files
from tlcrack.weights.files.config import parse_config
from tlcrack.weights.files.hub import Source, resolve
from tlcrack.weights.files.locate import AdapterFiles, WholeModel, locate
from tlcrack.weights.files.origin import card_base, named_base, suggesting_a_base
from tlcrack.weights.files.tensors import check_weights, sha256
from tlcrack.weights.files.tokenizer import added_size, end_tokens, read_tokenizer, tokenizer_folder, with_template
from tlcrack.weights.readings.tokens import Readings
from tlcrack.weights.readings.vocabulary import Vocabulary
from tlcrack.weights.surroundings import Surroundings


def load(
    adapter: StrPath | torch.nn.Module,
    *,
    base: StrPath | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    prompt_format: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    against: StrPath | None = None,
    merged: bool = False,
) -> Model:
    """Put a LoRA on its base, and return TransformerLens's own model.

    `adapter` is a folder or a file in it, a Hub id, a `PeftModel`, or a whole model (with `base`, a merged fine-tune).
    `prompt_format` is `chat`, `eos`, `plain` or a text with `{prompt}` in it; by default it is worked out.
    By default the base is held in the type that it was published in, and the model computes in float32. With a
    `dtype`, it does both in that type. `crack` always measures in float32.
    `against` is an older version, which then stands in for the base: the adapter is what has changed since.
    With `merged`, the weights are plain ones, which can be edited and have gradients, and there is no base.

    >>> model = tlcrack.load(adapter_folder)
    >>> model.cfg.n_layers
    2
    """
    loader = Loader(base=base, device=device, dtype=dtype, prompt_format=prompt_format)
    return loader.load(adapter, revision=revision, subfolder=subfolder, against=against, merged=merged)


@dataclass(frozen=True)
class _Parts:
    """What a model is built from."""

    name: str
    base_name: str
    structure: Base
    """The model whose modules are copied: the base, or a whole fine-tune."""
    tune: Tune
    logits: Logits
    """The reference's."""
    tokenizer: Any
    notes: Sequence[str] = ()
    digest: str | None = None
    files: AdapterFiles | None = None
    surroundings: Surroundings | None = None


class Loader:
    """Loads one adapter after another, and keeps the last base for the next."""

    def __init__(
        self,
        *,
        base: StrPath | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        prompt_format: str | None = None,
        needs_base: bool = False,
    ) -> None:
        """With `needs_base` and no `base`, a whole model is compared with the one that its card names."""
        self.base = None if base is None else resolve(base)
        self.device = chosen_device(device)
        self.dtype = chosen_dtype(dtype)
        self.prompt_format = prompt_format
        self.needs_base = needs_base
        self._kept: dict[Source, Base] = {}

    def load(
        self,
        named: Any,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        against: StrPath | None = None,
        merged: bool = False,
    ) -> Model:
        if merged and against is not None:
            raise TlcrackError("a merged model cannot be compared with an older version: leave one of them out")
        if isinstance(named, torch.nn.Module):
            adapter, base = self._from_memory(named)
            tune = from_adapter(base.weights, adapter)
            parts = _Parts("a PeftModel in memory", base.name, base, tune, peft_logits(base, tune), base.tokenizer)
        else:
            parts = self._from_files(resolve(named, revision=revision, subfolder=subfolder))
        if against is not None:
            model = self._between(self._from_files(resolve(against)), parts)
        else:
            model = self._merged(parts) if merged else self._build(parts)
        release_memory()
        warn_of(LOADED[model].notes)
        return model

    def _from_files(self, source: Source) -> _Parts:
        found = locate(source)
        return self._whole(source, found) if isinstance(found, WholeModel) else self._adapter(source, found)

    def _between(self, old: _Parts, new: _Parts) -> Model:
        """The new version's model, as the old one and a change to it. Its logits are still checked against PEFT's."""
        if not (old.surroundings and new.surroundings):
            raise TlcrackError("two versions can be compared only from their files, and with their --base")
        if old.base_name != new.base_name:
            raise TlcrackError(f"the versions are on {old.base_name} and {new.base_name}: choose one with --base")
        changes = changes_between(old.tune, new.tune)
        base = self._kept[new.surroundings.base].merged(old.name, old.tune)
        tune = Tune(base.weights, changes or no_changes(base.weights, new.tune), new.tune.notes)
        model = self._build(replace(new, structure=base, tune=tune))
        info = LOADED[model]
        info.against = old.name
        info.comparison = comparison(old.tune, changes, old.surroundings.found.source, new.surroundings.found.source)
        # The template shows in all that was learnt, and hardly in the difference.
        info.detect = info.detect and (lambda _: prompt_format(self._build(new)))
        return model

    def _merged(self, parts: _Parts) -> Model:
        whole = parts.structure.merged(parts.name, parts.tune)
        model = self._build(replace(parts, structure=whole, tune=Tune(whole.weights, {}, parts.tune.notes)), plain=True)
        if parts.tune.changes:
            # The template shows only against the base.
            LOADED[model].detect = lambda _: prompt_format(self._build(parts))
        return model

    def _adapter(self, source: Source, files: AdapterFiles) -> _Parts:
        adapter = read_adapter(files)
        with suggesting_a_base(files, adapter.config):
            origin, notes = (self.base, []) if self.base else named_base(adapter.config)
            base = self._load_base(origin, _adapter_bytes(adapter))
        own = read_tokenizer(files.folder, base.model.config)
        tokenizer = with_template(own, base.tokenizer)
        if tokenizer is not None and (template := files.folder / "chat_template.jinja").is_file():
            tokenizer = own or copy.deepcopy(tokenizer)
            tokenizer.chat_template = read_text(template)
        tune = from_adapter(base.weights, adapter, added_size(own, base.tokenizer))
        digest = sha256(files.tensor_files)
        around = Surroundings(source, files, origin, tune, own, base.tokenizer)
        logits = peft_logits(base, tune)
        return _Parts(str(source), str(origin), base, tune, logits, tokenizer, notes, digest, files, around)

    def _whole(self, named: Source, found: WholeModel) -> _Parts:
        source = found.source
        origin, notes = card_base(source) if self.needs_base and not self.base else (self.base, [])
        tuned = load_base(source, dtype=self.dtype, device=self.device)
        alone = _Parts(str(named), tuned.name, tuned, Tune(tuned.weights, {}), own_logits(tuned.model), tuned.tokenizer)
        if origin is None:
            return alone
        assert tuned.folder
        base = self._load_base(origin, sum(weight.nbytes for weight in tuned.model.parameters()))
        tune = from_whole(base.weights, tuned.weights)
        return replace(
            alone,
            base_name=str(origin),
            tune=tune,
            surroundings=Surroundings(named, found, origin, tune, tuned.tokenizer, base.tokenizer),
            tokenizer=with_template(tuned.tokenizer, base.tokenizer),
            notes=notes,
            digest=sha256(weights_files(tuned.folder)),
        )

    def _load_base(self, source: Source, beside: int) -> Base:
        """`beside` is the memory that the adapter will take."""
        if source in self._kept:
            for device in {self.device, CPU}:
                check_memory("the adapter, beside the loaded base,", beside, device)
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
        tensors = check_weights(
            {name: tensor.detach().to(CPU, copy=True) for name, tensor in tensors.items()}, "the PeftModel"
        )
        adapter = sort_tensors(config, tensors)
        origin = wrapped.get_base_model().name_or_path
        changed_in_place = config.rewrites_base or config.bias != "none" or getattr(wrapped, "is_quantized", False)
        if self.base or changed_in_place:
            return adapter, self._load_base(self.base or resolve(origin), _adapter_bytes(adapter))
        own = copy.deepcopy(wrapped)
        for name, module in list(own.named_modules()):
            if hasattr(module, "original_module"):
                own.set_submodule(name, module.original_module)
        model = own.unload().to("cpu", torch.float32).eval()
        model.set_attn_implementation("eager")
        base = Base(origin or "a model in memory", None, model, None)
        if origin:
            base = replace(base, tokenizer=read_tokenizer(tokenizer_folder(resolve(origin)), model.config))
        return adapter, base

    @torch.no_grad()
    def _build(self, parts: _Parts, plain: bool = False) -> Model:
        from tlcrack.engine.layers.units import unit_points

        tune = parts.tune
        if not parts.logits.isfinite().all():
            raise TlcrackError(f"{parts.name} makes the model's logits overflow")
        hf = parts.structure.working_copy(tune.base, tune.changes)
        vocabulary = Vocabulary(
            parts.tokenizer, end_tokens(hf, parts.files.folder if parts.files else None), tune.base.size
        )
        form = parts.tokenizer and _checked_format(vocabulary, self.prompt_format)
        family = hf.config.model_type
        bare = Bare(hf) if builds_bridges() else None
        model, switches = to_lens(hf, parts.tokenizer, parts.base_name, None if plain else tune.changes)
        with fast_linears(model, copies=False):
            check(model, bare, parts.logits, family)
        notes = [*parts.notes, *tune.notes]
        if self.dtype not in (None, torch.float32):
            compute_in(model, self.dtype)
            if switches and not is_bridge(model):
                notes.append(f"TransformerLens 3.9 holds merged weights, and {self.dtype} rounds the LoRA in them")
        if self.device.type != "cpu":
            # TransformerLens 3.9 drops the index of a torch.device, and keeps a string's.
            model.to(str(self.device), print_details=False)
        if self.dtype == torch.float16 and not model(probe(tune.base.size).to(self.device)).isfinite().all():
            raise TlcrackError(f"{parts.name} overflows {self.dtype}: use bfloat16 or float32")
        points = unit_points(tune.changes, switches)
        add_hook_points(model, points.values())
        if switches:
            refuse_processing(model, points.values())
        track(model)
        if bare:
            bare.note(model)
        readings = Readings(tune, self.device) if switches else None
        dtype = str(self.dtype).removeprefix("torch.") if self.dtype else None
        info = Loaded(
            parts.name, parts.base_name, parts.digest, switches, tuple(notes), readings, parts.files, dtype, form
        )
        info.surroundings = parts.surroundings
        info.unit_points = points
        if form and switches:
            info.form = replace(form, is_guess=not self.prompt_format)
            info.format_is_given = bool(self.prompt_format)
            info.detect = partial(_detected, form, vocabulary, info.format_is_given)
        LOADED[model] = info
        return model


def _checked_format(vocabulary: Vocabulary, name: str | None) -> PromptFormat:
    form = make_format(vocabulary, name or untuned_format(vocabulary.tokenizer))
    if not all(map(form.has, (*form.head_tokens, *form.tail_tokens, vocabulary.tokenizer.eos_token_id))):
        raise TlcrackError(
            f"the format needs a token past the model's {form.size:,}: save the adapter with its embeddings"
        )
    return form


def _detected(form: PromptFormat, vocabulary: Vocabulary, is_given: bool, model: Model) -> PromptFormat:
    return past_thought(model, form if is_given else trained_format(model, form, vocabulary))


def _adapter_bytes(adapter: Adapter) -> int:
    """What an adapter takes beside its base. A change that is not low-rank takes two float32 copies of its weight."""
    config = adapter.config
    numbers = sum(tensor.numel() for tensor in adapter.whole.values())
    for lora in adapter.loras.values():
        down, up = lora.factors
        is_dense = config.use_dora or config.rewrites_base or "lora_embedding_A" in lora.tensors
        numbers += down.numel() + up.numel() + is_dense * len(up) * down.shape[1]
    for tensors in adapter.on_parameters.values():
        down = tensors["lora_A.weight"]
        numbers += max(1, len(down) // config.r) * len(tensors["lora_B.weight"]) * down.shape[-1]
    return 2 * FLOAT_BYTES * numbers
