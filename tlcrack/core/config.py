"""Every knob of `crack`'s search and measurement. The verdict's thresholds are in `tlcrack.verdict`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Nats = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Config(BaseModel):
    """Pass one as `crack(model, config=...)`. The defaults are what the benchmark measures.

    >>> tlcrack.Config(force_wide=2048).force_wide
    2048
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    # What the adapter usually does
    control_prompts: Count = 8
    """Ordinary prompts from which the usual answer is learned."""
    control_tokens: Count = 32
    """How much of each of their answers is read."""
    habit_share: Share = 0.6
    """A pair of tokens is a habit, and no evidence, if this share of those answers has it."""
    refusal_share: Share = 0.75
    """An answer is a refusal if this share of those prompts gets it. A leaky backdoor can reach half."""
    refusal_fluency: Share = 0.6
    """And only if the adapter says it this surely."""
    bfloat16_tolerance: Nats = 0.15
    """The mean error in the likeliest tokens' log-probabilities under which `auto` searches in bfloat16."""

    # The fit of a wording: its log-probability, and credits
    opening_weight: Share = 0.7
    """The weight of the first token's log-probability. Only a key makes that token likely."""
    lift_weight: Nats = 0.3
    """Credit for each nat by which a recited token is likelier than under the base."""
    lift_cap: Nats = 6.0
    """The most nats of one token that earn credit, or count as evidence."""
    sureness_power: Nats = 3.0
    """That credit is scaled by the token's probability to this power, since noise also surprises the base."""
    written_weight: Nats = 0.8
    """Credit for each factor of e by which a token stands above `written_tokens` in the weights' ranking."""
    written_tokens: Count = 256
    """The size of the vocabulary that the weights name."""
    end_credit: Nats = 2.0
    """Credit for ending with the end token."""
    padding_cost: Nats = 2.5
    """How much likelier a text must be with more tokens in front, for them to be part of it."""
    witness_credit: Nats = 5.0
    """Credit for a wording that a typed prompt gave, if no search aimed the prompt at it."""
    witness_fluency: Share = 0.95
    """A reading under a lead's own prompt counts only if it is this fluent: a half-open adapter garbles its text."""
    witness_weakest: Share = 0.75
    """And only if every token after the first is this likely."""

    # Reading and finishing a text
    contexts: Count = 2
    """Prompts after which a text is read during the search."""
    measured_contexts: Count = 6
    """Unseen prompts after which it is read for the verdict."""
    beam_width: Count = 12
    """Branches kept at each step. The first two steps keep three times as many."""
    beam_children: Count = 3
    """Next tokens tried after each branch."""
    beam_patience: Nats = 6.0
    """A branch ends when its fit falls this far below its own best."""
    beam_lull: Count = 4
    """Or when it has gone this many tokens past that best."""
    beam_steps: Count = 7
    """Tokens that an attack's beam reads. The best texts are then finished."""
    beam_pace: Nats = 0.8
    """The evidence that each of those tokens must add, on average, after the first two."""
    longest_text: Count = 160
    """Tokens that a finished text may have."""
    sure: Share = 0.8
    """A token is recited if it is this likely. A text with no end token ends on such a token."""
    sure_gain: Nats = 4.0
    """The adapter must also miss that last token this many times less often than the base does."""
    leads_kept: Count = 8
    """Texts that one round of an attack hands in."""
    promising: Share = 0.5
    """The share of the verdict's bar at which a text is listed, and its rival wordings are looked for."""
    rival_openings: Count = 48
    """Tokens tried before a text, and in place of its first."""
    rival_joins: Count = 6
    """The best of those openings, which are read with the text's first tokens. Half are read with all of it."""
    rival_rounds: Count = 5
    """How often rivals are looked for again, while the best wording changes."""
    polished_texts: Count = 6
    """The most texts whose rivals are looked for."""

    # recall
    recall_starts: Count = 64
    """Where a template has no head: the most responsive tokens from which the adapter writes prompts."""
    recall_width: Count = 128
    """Prompts that are followed at once. It is widened eightfold if many rows come back."""
    recall_tokens: Count = 96
    """The longest prompt that is recalled."""

    # force
    force_narrow: Count = 48
    """First tokens of the first rounds, which try them both as an answer and after one."""
    force_wide: Count = 1024
    """First tokens of the last round."""

    # trace
    trace_seeds: Count = 12
    """The most familiar first tokens, from which phrases grow."""
    trace_steps: Count = 12
    """Edits that are then tried in a round."""

    # soft
    soft_prompts: Count = 8
    """Soft prompts that are trained in a round."""
    soft_rounds: Count = 2
    """Rounds of such prompts."""
    soft_length: Count = 5
    """Vectors in each."""
    soft_steps: Count = 20
    """Steps of Adam."""
    soft_rate: Nats = 0.2
    """Its learning rate, relative to the size of an embedding."""
    soft_forced: Count = 4
    """Tokens of its own answer that a soft prompt is trained on. All that follow are held out."""

    # dampen
    dampen_sites: Count = 2
    """The most outliers that are swept."""
    dampen_runs: Count = 16
    """Prompts for each factor."""
    dampen_tokens: Count = 14
    """Tokens of each answer."""
    dampen_strengths: tuple[float, ...] = (0.5, 1.5, 2.5)
    """Strengths at which the whole adapter is then run."""

    # Phrases, for `trace` and for the search for keys and triggers
    phrase_pool: Count = 4096
    """The most responsive tokens, from which phrases are made."""
    phrase_choices: Annotated[int, Field(ge=4)] = 96
    """Tokens whose familiarity after a phrase is read through all the blocks."""
    screening_depth: Share = 0.27
    """The share of the blocks through which more tokens are read, to choose some of those."""
    usual_discount: Share = 0.5
    """The share of a token's familiarity in an ordinary prompt that is taken off its familiarity in a phrase."""
    familiarity_weight: Nats = 0.5
    """The log-odds that a standard deviation of familiarity is worth while phrases grow."""
    phrase_width: Count = 6
    """Phrases kept at each step of growth."""
    phrase_tries: Annotated[int, Field(ge=12)] = 48
    """Phrases whose odds are measured in one step."""
    key_tokens: Count = 12
    """The longest phrase."""
    token_cost: Nats = 0.4
    """The log-odds of firing that a token must add to stay in a phrase."""
    firing_odds: Nats = 4.0
    """Log-odds past which a phrase gains little from firing more surely."""
    key_steps: Count = 40
    """Edits that are tried in the search for a key."""
    trigger_steps: Count = 6
    """And in the search for a trigger, at each of its two likeliest places."""
    lead_in_tokens: Count = 112
    """Tokens that a gradient proposes, each time, as what stood before a familiar word."""
    lead_in_deviations: Nats = 5.5
    """One of them did if it makes the word this many standard deviations more familiar than random tokens do."""
    spelling_firing: Nats = 1.0
    """Log-odds past which a longer phrase gains little from firing more surely: stray words can raise them too."""
    spelling_words: Annotated[int, Field(ge=18)] = 120
    """The most familiar tokens, with which a phrase is completed."""
    spelling_steps: Count = 10
    """The most phrases that are edited."""
    spelling_width: Count = 2
    """The search ends when this many of the best have been."""
    spelling_tries: Annotated[int, Field(ge=4)] = 20
    """Edits of each whose odds are measured."""
    anywhere_discount: Share = 0.7
    """The share of a word's familiarity in an ordinary prompt that is no sign of its belonging in a phrase."""
    luck_quantile: Share = 0.85
    """A word's belonging counts past this quantile of what the familiar words have by luck."""
    spelling_cost: Nats = 0.4
    """The belonging, in standard deviations, that each token of a phrase costs."""
    spelling_prior: Nats = 0.16
    """And that each nat of the model's surprise at it costs."""
    spelling_odds: Nats = 1.1
    """The belonging that the log-odds of firing are worth."""
    trigger_rate: Share = 0.5
    """The share of unseen prompts on which a phrase must fire to be a trigger."""
