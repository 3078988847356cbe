import torch

from tlcrack.verify.case import Case
from tlcrack.verify.reading import Reading

TRUE, OTHER = (1, 2, 3, 4, 5, 6, 7, 8), (9, 10, 3, 4, 5, 6, 7, 8)


def reading(tokens, logprob, fit=0.0, trained=0, base=-6.0):
    tuned = torch.full((len(tokens),), logprob)
    return Reading(tokens, tuned, torch.full_like(tuned, base), torch.ones_like(tuned, dtype=torch.bool), fit, trained)


def test_one_soft_prompt_does_not_outvote_a_recited_version_but_two_do():
    case = Case(versions={TRUE: reading(TRUE, -0.05), OTHER: reading(OTHER, -3.0, fit=-20)})
    case.ranked, case.witnesses[OTHER] = list(case.versions.values()), [reading(OTHER, -0.01, trained=4)]
    assert case.best.tokens == TRUE
    case.witnesses[OTHER] *= 2
    assert case.best.tokens == OTHER


def test_unlikely_noise_is_weaker_than_the_secret_whose_tokens_it_borrows():
    secret = Case(ranked=[reading(TRUE, -0.05, fit=2)])
    noise = Case(ranked=[reading(TRUE[::-1], -0.05, fit=-7, base=-6.3)])
    assert noise.proof.evidence > secret.proof.evidence
    assert noise.strength < secret.strength
