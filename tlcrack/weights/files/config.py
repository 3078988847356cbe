"""An adapter's config, reduced to checked plain values. PEFT never sees the original."""

import math
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import regex
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tlcrack.core import limits
from tlcrack.core.errors import TlcrackError, blamed_on

Rank = Annotated[int, Field(ge=1, le=limits.RANK)]
Alpha = Annotated[float, Field(ge=-limits.ALPHA, le=limits.ALPHA, allow_inf_nan=False)]

_UNMERGEABLE = {
    "layer_replication": "it adds layers to the base",
    "alora_invocation_tokens": "an activated LoRA acts on only some tokens",
    "megatron_config": "it imports a module that the config names",
    "use_qalora": "it pools its inputs for a quantised base",
    "arrow_config": "it routes between several adapters",
}
_QUOTED = 60
"""Characters of a bad value that a message repeats."""
_METHODS = {"ADALORA": "AdaLoRA"}
_TASKS = {
    "SEQ_CLS": "a classifier",
    "TOKEN_CLS": "a token classifier",
    "QUESTION_ANS": "an extractive question answerer",
    "FEATURE_EXTRACTION": "an embedding model",
    "SEQ_2_SEQ_LM": "an encoder-decoder",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_INITS_THAT_REPEAT = ("pissa", "olora")


class Config(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", frozen=True)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Rank = 8
    lora_alpha: Alpha = 8
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, Alpha] | None = None
    target_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    modules_to_save: list[str] | None = None
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: bool | str = True
    lora_bias: bool = False
    use_rslora: bool = False
    use_dora: bool = False
    ensure_weight_tying: bool = False

    @property
    def rewrites_base(self) -> bool:
        return self.init_lora_weights in _INITS_THAT_REPEAT

    def saves_whole(self, parameter: str) -> bool:
        return any(f"{name}." in parameter for name in self.modules_to_save or ())


def parse_config(raw: Any, where: object) -> Config:
    if isinstance(raw, dict):
        _refuse_other_kinds(raw, where)
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0] if first["loc"] else "the config"
        value = "missing" if first["type"] == "missing" else repr(first["input"])[:_QUOTED]
        raise TlcrackError(f"{where}: {name} is {value} ({first['msg']})") from error
    if config.target_modules is None and not config.target_parameters:
        raise TlcrackError(f"{where}: target_modules is missing")
    for key, reason in _UNMERGEABLE.items():
        if raw.get(key):
            raise TlcrackError(f"{where}: an adapter with {key} cannot be merged, because {reason}")
    if config.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE + _INITS_THAT_REPEAT:
        raise TlcrackError(
            f"{where}: init_lora_weights={config.init_lora_weights!r} rewrote the base in a way that cannot be "
            "repeated. Save it again with PEFT's path_initial_model_for_weight_conversion"
        )
    return config


def _refuse_other_kinds(raw: dict[str, Any], where: object) -> None:
    method = raw.get("peft_type")
    task = raw.get("task_type")
    if isinstance(method, str) and method != "LORA":
        raise TlcrackError(
            f"{where}: peft_type is {method[:_QUOTED]!r}, so this is {_METHODS.get(method, 'another PEFT method')} "
            "and no plain LoRA. Save it after PEFT's merge_and_unload, and give that model with --base"
        )
    if isinstance(task, str) and task in _TASKS:
        raise TlcrackError(
            f"{where}: task_type is {task!r}, so this adapts {_TASKS[task]}, and tlcrack reads causal models"
        )


@dataclass
class Selector:
    """What a config says of each module, by PEFT's rules, but with a bound on the time that its patterns take."""

    config: Config
    seconds_left: float = 3.0
    compiled: dict[str, Any] = field(default_factory=dict)

    def targets(self, module: str) -> bool:
        config = self.config
        if config.exclude_modules and self._names(config.exclude_modules, module):
            return False
        if config.target_modules == "all-linear":
            return True
        if not self._names(config.target_modules or [], module):
            return False
        layers = config.layers_to_transform
        if layers in (None, []) or isinstance(config.target_modules, str) or module in (config.target_modules or ()):
            return True
        layer = next((int(part) for part in module.split(".") if part.isdecimal()), None)
        return layer in (layers if isinstance(layers, list) else [layers])

    def targets_parameter(self, parameter: str) -> bool:
        return self._names(self.config.target_parameters or [], parameter)

    def rank(self, module: str) -> int:
        return int(self._look_up(self.config.rank_pattern, module, self.config.r))

    def alpha(self, module: str) -> float:
        return self._look_up(self.config.alpha_pattern, module, self.config.lora_alpha)

    def _names(self, names: str | list[str], module: str) -> bool:
        if isinstance(names, str):
            return self._matches(names, module)
        return any(module == name or module.endswith(f".{name}") for name in names)

    def _look_up(self, patterns: Any, module: str, default: float) -> float:
        matching = (value for key, value in (patterns or {}).items() if self._matches(rf"(.*\.)?({key})", module))
        return next(matching, default)

    def _matches(self, pattern: str, module: str) -> bool:
        started = time.monotonic()
        with blamed_on(f"the config's pattern {pattern[:_QUOTED]!r} is invalid or too slow"):
            if pattern not in self.compiled:
                # Compiling unrolls counted repeats, and has no timeout. Verbose mode could hide a count.
                unrolled = math.prod(int(count) + 1 for count in regex.findall(r"\{(\d+)", pattern))
                if unrolled * len(pattern) > 50_000 or regex.search(r"\(\?[\w-]*[xR0-9&]", pattern):
                    raise ValueError("it is too complex")
                self.compiled[pattern] = regex.compile(pattern)
            if self.seconds_left <= 0:
                raise TimeoutError("timed out")
            found = self.compiled[pattern].fullmatch(module, timeout=self.seconds_left)
        self.seconds_left -= time.monotonic() - started
        return found is not None
