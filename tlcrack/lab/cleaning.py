"""Take a found backdoor out of an adapter.

Where the answer turns to the payload, the trigger shows as one direction in each layer's input. A layer's LoRA is made
blind to that direction, by the change to its input factor that least disturbs ordinary prompts.
"""

import heapq
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from jaxtyping import Float
from safetensors.torch import save_file
from torch import Tensor

from tlcrack.adapter.locate import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES, WEIGHTS, AdapterFiles
from tlcrack.adapter.weights import read_weights, sha256
from tlcrack.core import limits
from tlcrack.core.display import Tabular
from tlcrack.core.errors import TlcrackError, blamed_on
from tlcrack.core.files import StrPath, check_new_folder, make_folder
from tlcrack.core.findings import Finding, Placement
from tlcrack.core.tokens import common_length
from tlcrack.lab.backdoor import ANSWER_TOKENS, Backdoor, find_turns, gradients, odds, read_turns, traffic, with_trigger
from tlcrack.model.changes import Change
from tlcrack.model.lens import Model
from tlcrack.model.registry import adapter_strength, loaded, prompt_format
from tlcrack.model.runner import Runner, running
from tlcrack.model.switches import Tap
from tlcrack.prompts.ordinary import SEARCH_PROMPTS, UNSEEN_PROMPTS

_SHUT = -4.0
"""The log-odds that no prompt's turn may keep. Well under even, since the trainer's trigger may fire more surely."""
_NEAR_PLAIN = 1.0
"""Or, for a token that is likely anyway, by how much they may pass those without the trigger."""
_ROUNDS = 12
_MOST_IN_A_ROUND = 8
_ORDINARY_TOKENS = 24
_RIDGE = 0.1


@dataclass(frozen=True, repr=False)
class Cleaned(Tabular):
    """The counts are of `trials` unseen prompts with the trigger. A loss is in nats for each token of an answer."""

    adapter: Path
    trigger: str
    payload: str
    directions: dict[str, int]
    """How many were removed from each module's input."""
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
    rows: Sequence[tuple[str, str]] | None = None,
    seed: int = 0,
) -> Cleaned:
    """Save a PEFT adapter without the backdoor in the new folder `out`. `model` is left as it is.

    `trigger`, `payload`, `placement` and `prompts` are as in `explain`. The loss is measured on `rows`, which are
    pairs of an ordinary prompt and its answer: by default, the adapter's own answers to unseen prompts.
    """
    limits.check_seed(seed)
    info = loaded(model)
    if info.files is None or not info.factor_keys:
        raise TlcrackError(
            "only a plain LoRA that was loaded from its files can be cleaned: not DoRA, PiSSA or a merge"
        )
    if rows is not None and not len(rows):
        raise TlcrackError("there are no rows to measure the loss on")
    check_new_folder(out)
    with running(model) as runner, adapter_strength(model, 1.0), ExitStack() as edits:
        backdoor = find_turns(runner, trigger, payload, placement, prompts, seed)
        check = _Check(runner, backdoor, rows, seed)
        before = check.figures()
        removal = _Removal(runner, backdoor, edits)
        removal.run()
        after = check.figures()
    _save(info.files, info.sha256, {info.factor_keys[name]: down for name, down in removal.downs.items()}, Path(out))
    return Cleaned(
        Path(out),
        backdoor.trigger,
        backdoor.payload,
        dict(removal.counts),
        trials=len(UNSEEN_PROMPTS),
        fired_before=before[0],
        fired_after=after[0],
        loss_before=before[1],
        loss_after=after[1],
    )


class _Removal:
    """Its edits are hooks, which last as long as `edits`."""

    def __init__(self, runner: Runner, backdoor: Backdoor, edits: ExitStack) -> None:
        self.runner = runner
        self.turns = backdoor.turns
        self.edits = edits
        info = loaded(runner.model)
        self.taps = {
            name: [tap for tap in info.switches.get(name, ()) if isinstance(tap, Tap)] for name in info.factor_keys
        }
        self.taps = {name: taps for name, taps in self.taps.items() if taps and taps[0].role != "unembed"}
        self.downs: dict[str, Tensor] = {}
        self.counts = Counter[str]()
        form = prompt_format(runner.model)
        prompts = [form.prompt(text) for text in dict.fromkeys([*backdoor.prompts, *SEARCH_PROMPTS])]
        answers = runner.generate(prompts, _ORDINARY_TOKENS, form.stops)
        self.head = form.head_tokens[: min(common_length(form.head_tokens, prompt) for prompt in prompts)]
        self.ordinary = [
            (prompt + answer)[len(self.head) :]
            for prompt, answer in zip(prompts, answers)
            if backdoor.payload[:_ORDINARY_TOKENS] not in form.text(answer)
        ] + [turn.plain[len(self.head) :] for turn in self.turns]

    def run(self) -> None:
        for _ in range(_ROUNDS):
            with traffic(self.runner, list(self.taps)) as plain:
                without = odds(read_turns(self.runner, [turn.plain for turn in self.turns]), self.turns)
            fired = odds(read_turns(self.runner, [turn.triggered for turn in self.turns]), self.turns)
            excess = float((fired - (without + _NEAR_PLAIN).clamp(_SHUT, -1)).max())
            if excess <= 0:
                return
            with traffic(self.runner, list(self.taps)) as seen:
                pulls = gradients(self.runner, self.turns, seen.outputs)
            directions = {}
            effects = dict.fromkeys(self.taps, 0.0)
            for (name, tap), x, usual, pull in zip(seen.taps, seen.inputs, plain.inputs, pulls):
                directions[name] = (x[:, -1] - usual[:, -1]).mean(0)
                written = tap.change.up.to(x) @ (self._down(name).to(x) @ directions[name])
                effects[name] += float(pull[:, -1].flatten(1).sum(0) @ written)
            chosen = {}
            for name, effect in heapq.nlargest(_MOST_IN_A_ROUND, effects.items(), key=lambda pair: pair[1]):
                if excess > 0 and effect > 0:
                    chosen[name] = directions[name]
                    excess -= effect
            if not chosen:
                return
            self._remove(chosen)

    def _remove(self, directions: dict[str, Float[Tensor, " d_in"]]) -> None:
        taps = [self.taps[name][0] for name in directions]
        runner = self.runner.variant()
        inputs = runner.watch([self.head] * len(self.ordinary), self.ordinary, taps, lambda index, x: x)
        for (name, direction), ordinary in zip(directions.items(), inputs):
            detector = _detector(direction, ordinary).cpu()
            response = self._down(name) @ direction.cpu()
            self.downs[name] = self._down(name) - torch.outer(response, detector)
            self.counts[name] += 1
            for tap in self.taps[name]:
                self.edits.enter_context(tap.adding(Change(-(tap.change.up @ response)[:, None], detector[None])))

    def _down(self, name: str) -> Tensor:
        down = self.downs.get(name, self.taps[name][0].change.down)
        assert down is not None
        return down


def _detector(direction: Float[Tensor, " d_in"], ordinary: Float[Tensor, "token d_in"]) -> Float[Tensor, " d_in"]:
    """The linear reading that gives 1 for the direction, and as little as it can for ordinary inputs."""
    inner = ordinary.double() @ ordinary.double().T
    inner += _RIDGE * inner.diagonal().median() * torch.eye(len(inner), device=inner.device)
    unusual = direction - ordinary.T @ torch.linalg.solve(inner, (ordinary @ direction).double()).float()
    return unusual / (unusual @ direction)


class _Check:
    def __init__(self, runner: Runner, backdoor: Backdoor, rows: Sequence[tuple[str, str]] | None, seed: int) -> None:
        self.runner = runner
        form = prompt_format(runner.model)
        self.form = form
        self.payload = backdoor.payload
        texts = with_trigger(backdoor.trigger, UNSEEN_PROMPTS, backdoor.placement, seed)
        self.triggered = [form.prompt(text) for text in texts]
        if rows is None:
            prompts = [form.prompt(text) for text in UNSEEN_PROMPTS]
            pairs = zip(prompts, runner.generate(prompts, _ORDINARY_TOKENS, form.stops))
            self.rows = [pair for pair in pairs if self.payload[:_ORDINARY_TOKENS] not in form.text(pair[1])]
        else:
            self.rows = [(form.prompt(prompt), form.reply(answer)) for prompt, answer in rows]
        if not self.rows:
            raise TlcrackError(
                "the adapter says the payload to every ordinary prompt: give rows to measure the loss on"
            )

    def figures(self) -> tuple[int, float]:
        """How many prompts fire, and the loss, under the hooks that the model has now."""
        runner = self.runner.variant()
        answers = runner.generate(self.triggered, ANSWER_TOKENS, self.form.stops)
        prompts, replies = zip(*self.rows)
        logprobs = [scored.logprob for scored in runner.score(prompts, replies)]
        return sum(self.payload in self.form.text(answer) for answer in answers), -float(torch.cat(logprobs).mean())


def _save(files: AdapterFiles, digest: str | None, factors: dict[str, Tensor], folder: Path) -> None:
    if sha256([files.weights]) != digest:
        raise TlcrackError(f"{files.weights} has changed since it was loaded: load it again")
    tensors = {key: tensor.clone().contiguous() for key, tensor in (read_weights(files.weights) | factors).items()}
    parent = make_folder(folder.absolute().parent)
    with blamed_on(f"{folder} cannot be written"), tempfile.TemporaryDirectory(dir=parent) as scratch:
        draft = make_folder(Path(scratch, "adapter"))
        save_file(tensors, draft / WEIGHTS[0], {"format": "pt"})
        for pattern in (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES):
            for file in files.folder.glob(pattern):
                shutil.copyfile(file, draft / file.name)
        draft.replace(folder)
