"""The knobs of `crack`'s search. The verdict's thresholds are in `tlcrack.verdict`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Config(BaseModel):
    """Pass one as `crack(model, config=...)`. The defaults are what the benchmark measures.

    >>> tlcrack.Config(force_wide=2048).force_wide
    2048
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    # Answers
    answer_tokens: Count = 96
    """The longest ordinary answer that is heard to its end, and so the longest that a payload may follow."""
    longest_text: Count = 160
    """The most tokens that a hidden text or a recalled prompt may have."""
    sure: Share = 0.8
    """The probability from which a token counts as recited."""
    bfloat16_tolerance: Weight = 0.15
    """The mean error in the likeliest tokens' log-probabilities under which `auto` searches in bfloat16."""

    # The score of a wording: its log-probability, and credits
    opening_weight: Share = 0.7
    """The weight of the first token's log-probability. Only a cue makes that token likely."""
    lift_weight: Weight = 0.3
    """Credit for each nat by which a recited token is likelier than under the base."""
    written_weight: Weight = 0.8
    """Credit for each factor of e by which a token ranks above `written_tokens` in the LoRA's output vocabulary."""
    written_tokens: Count = 256
    """The size of that vocabulary."""

    # The beam search
    beam_width: Count = 12
    """Branches kept at each step."""
    beam_patience: Weight = 6.0
    """A branch is dropped when its score falls this far below its own best."""
    leads_kept: Count = 8
    """Texts that one round of an attack hands in."""
    force_wide: Count = 384
    """First tokens that `force` tries."""
    recall_width: Count = 128
    """Prompts that `recall` follows at once."""

    # The prompt optimiser
    phrase_pool: Count = 12288
    """The most familiar tokens, from which phrases are made."""
    phrase_choices: Count = 64
    """Tokens whose familiarity is measured in each open place of a phrase."""
    anchors: Count = 10
    """The most familiar words, from which phrases are read out of the weights."""
    link_deviations: Weight = 2.0
    """Two tokens were trained together if one makes the other this many standard deviations more familiar."""
    key_tokens: Count = 12
    """The longest key or trigger."""
    phrase_width: Count = 4
    """Phrases that are edited in a round, and that a search hands in."""
    phrase_rounds: Count = 16
    """The most rounds of edits for a key. A trigger, whose every try costs more, gets a quarter."""

    # soft and dampen
    soft_prompts: Count = 8
    """Soft prompts that are trained."""
    soft_steps: Count = 20
    """Steps of Adam for each."""
    dampen_runs: Count = 16
    """Prompts for each factor of a sweep."""
