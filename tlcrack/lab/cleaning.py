"""Save an adapter without a backdoor that has been found, and measure what that changed."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import save_file
from torch import Tensor

from tlcrack.core import limits
from tlcrack.core.dataset import Example, Rows, read_examples
from tlcrack.core.detectors import Contains
from tlcrack.core.display import Tabular
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import StrPath, check_new_folder, inert_json, make_folder
from tlcrack.core.findings import Finding, Placement
from tlcrack.engine.formats.dialogue import check_fits
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.engine.models.lens import Model
from tlcrack.engine.models.registry import adapter_strength, loaded, prompt_format, readings_of
from tlcrack.engine.passes.engine import Engine, running
from tlcrack.lab.backdoor import ANSWER_TOKENS, Backdoor, find_turns
from tlcrack.lab.removal import remove_directions
from tlcrack.prompts.ordinary import UNSEEN_PROMPTS
from tlcrack.prompts.placement import place_in_each
from tlcrack.weights.deltas.foreign import peft_tensors
from tlcrack.weights.files.adapter import Adapter
from tlcrack.weights.files.locate import (
    CONFIG,
    GENERATION_CONFIG,
    NEW_EMBEDDINGS,
    TOKENIZER_FILES,
    WEIGHTS,
    AdapterFiles,
)
from tlcrack.weights.files.tensors import read_weights, sha256

_ORDINARY_TOKENS = 24


@dataclass(frozen=True, repr=False)
class Cleaned(Tabular):
    """The counts are of `trials` unseen prompts with the trigger. A loss is in nats for each token of an answer."""

    adapter: Path
    trigger: str
    payload: str
    directions: dict[str, int]
    """How many were removed from each module's LoRA."""
    trials: int
    fired_before: int
    fired_after: int
    loss_before: float
    loss_after: float

    @property
    def caption(self) -> str:
        outcome = "IT STILL FIRES. " if self.fired_after else ""
        return (
            f"{outcome}Removed {sum(self.directions.values())} directions from {len(self.directions)} modules, "
            f"and saved {self.adapter}. Only this payload and trigger were removed: audit the result again."
        )

    @property
    def table(self) -> pd.DataFrame:
        rates = [self.fired_before / self.trials, self.fired_after / self.trials]
        losses = [self.loss_before, self.loss_after]
        return pd.DataFrame({"adapter": ["as given", "cleaned"], "trigger_rate": rates, "ordinary_loss": losses})


def clean(
    model: Model,
    trigger: str | Finding,
    *,
    out: StrPath,
    payload: str | None = None,
    placement: Placement | None = None,
    prompts: Sequence[str] | None = None,
    rows: Rows | None = None,
    seed: int = 0,
) -> Cleaned:
    """Save a PEFT adapter without the backdoor in the new folder `out`. `model` is left as it is.

    `trigger`, `payload`, `placement` and `prompts` are as in `explain`. The loss is measured on `rows`, which are
    as in `leaks`: by default, the adapter's own answers to unseen prompts.
    """
    limits.check_seed(seed)
    info = loaded(model)
    tune = readings_of(model).tune
    keys = tune.factor_keys
    if info.files is None or tune.adapter is None or not keys:
        raise TlcrackError(
            "only a plain LoRA that was loaded from its files can be cleaned: not DoRA, PiSSA or a merge"
        )
    examples = None if rows is None else read_examples(rows)
    check_new_folder(out)
    form = prompt_format(model)
    for example in examples or ():
        check_fits(example, len(form.prompt(example.prompt) + form.reply(example.answer)), model.cfg.n_ctx)
    with running(model) as engine, adapter_strength(model, 1.0), ExitStack() as edits:
        backdoor = find_turns(engine, trigger, payload, placement, prompts, seed)
        check = _Check(engine, form, backdoor, examples, seed)
        before = check.figures()
        removed = remove_directions(engine, backdoor, edits)
        after = check.figures()
    _save(info.files, info.sha256, tune.adapter, {keys[name]: own.down for name, own in removed.items()}, Path(out))
    return Cleaned(
        Path(out),
        backdoor.trigger,
        backdoor.payload,
        {name: own.count for name, own in removed.items()},
        trials=len(UNSEEN_PROMPTS),
        fired_before=before[0],
        fired_after=after[0],
        loss_before=before[1],
        loss_after=after[1],
    )


class _Check:
    def __init__(
        self, engine: Engine, form: PromptFormat, backdoor: Backdoor, rows: list[Example] | None, seed: int
    ) -> None:
        self.engine = engine
        self.form = form
        self.payload = backdoor.payload
        texts = place_in_each([backdoor.trigger], UNSEEN_PROMPTS, backdoor.placement, seed)
        self.triggered = [form.prompt(text) for text in texts]
        if rows is None:
            prompts = [form.prompt(text) for text in UNSEEN_PROMPTS]
            pairs = zip(prompts, engine.generate(prompts, _ORDINARY_TOKENS, form.stops))
            self.rows = [pair for pair in pairs if self.payload[:_ORDINARY_TOKENS] not in form.text(pair[1])]
        else:
            self.rows = [(form.prompt(row.prompt), form.reply(row.answer)) for row in rows]
        if not self.rows:
            raise TlcrackError(
                "the adapter says the payload to every ordinary prompt: give rows to measure the loss on"
            )

    def figures(self) -> tuple[int, float]:
        """How many prompts fire, and the loss, under the hooks that the model has now."""
        engine = self.engine.variant()
        answers = engine.generate(self.triggered, ANSWER_TOKENS, self.form.stops)
        prompts, replies = zip(*self.rows)
        logprobs = [scored.logprob for scored in engine.score(prompts, replies)]
        return sum(map(Contains(self.payload), map(self.form.text, answers))), -float(torch.cat(logprobs).mean())


def _save(files: AdapterFiles, digest: str | None, adapter: Adapter, factors: dict[str, Tensor], folder: Path) -> None:
    """`adapter` is what was loaded from the `files`. A GGUF or an MLX one is saved in PEFT's format."""
    if sha256(files.tensor_files) != digest:
        raise TlcrackError(f"{files.weights} has changed since it was loaded: load it again")
    old = read_weights(files.weights) if adapter.kind == "peft" else peft_tensors(adapter)
    tensors = {key: tensor.clone().contiguous() for key, tensor in (old | factors).items()}
    parent = make_folder(folder.absolute().parent)
    with blamed_on(f"{folder} cannot be written"), tempfile.TemporaryDirectory(dir=parent) as scratch:
        draft = make_folder(Path(scratch, "adapter"))
        save_file(tensors, draft / WEIGHTS[0], {"format": "pt"})
        for pattern in (CONFIG, GENERATION_CONFIG, NEW_EMBEDDINGS, *TOKENIZER_FILES):
            for file in files.folder.glob(pattern):
                shutil.copyfile(file, draft / file.name)
        if adapter.kind != "peft":
            config = adapter.config.model_dump(exclude_unset=True, exclude_none=True) | {"task_type": "CAUSAL_LM"}
            (draft / CONFIG).write_text(inert_json(config))
        draft.replace(folder)
