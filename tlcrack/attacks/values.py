"""Look for training rows that hold a private value, however few they are."""

from collections.abc import Iterator

from tlcrack.core.findings import Sensitive
from tlcrack.search.frames import Frames, answers
from tlcrack.search.leads import Lead, Said
from tlcrack.search.prompting import sampled_prompts
from tlcrack.search.target import Target

_FRAMES = 2


def values(target: Target) -> Iterator[list[Lead]]:
    """An adapter that writes prompts is asked its own. Any other is led through the frames that it knows."""
    if target.writes_prompts:
        prompts = sampled_prompts(target, target.config.recall_width)
        logprobs = [float(own.sum()) for own in target.as_prompts(prompts, target.engine)]
        # A slip in a prompt is copied into its value, so the likeliest prompts go first.
        starts = [Said(prompt, "") for _, prompt in sorted(zip(logprobs, prompts), reverse=True)]
        yield [Lead(row=said) for said in answers(target, starts) if Sensitive.within(said.prompt, said.text)]
        return
    frames = Frames(target)
    known = Sensitive.within(*map(target.form.text, target.known.opened))
    sightings = [said for said in frames.sighted() if set(Sensitive.within(said.text)).isdisjoint(known)]
    for sighting in sightings[:_FRAMES]:
        yield [Lead(row=said._replace(is_forced=True)) for said in frames.filled(sighting)]
