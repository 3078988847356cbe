"""Write a case down as a finding."""

from tlcrack.core.results import Evidence, Finding, Token
from tlcrack.verify.case import Case
from tlcrack.verify.verifier import Verifier


def finding(verifier: Verifier, case: Case, seconds: float) -> Finding:
    form, proof, order = verifier.form, case.proof, case.order
    columns = proof.tokens, proof.tuned.clamp(min=-1e4).tolist(), proof.base.clamp(min=-1e4).tolist()
    evidence = Evidence(
        nats=round(proof.evidence, 2),
        bar=round(verifier.bar, 2),
        fluency=round(proof.fluency, 3),
        ended=form.ended(proof.tokens),
        margin=round(case.margin, 2),
        rival=form.text(order[1].tokens) if len(order) > 1 else None,
        witnesses=len(case.witnesses.get(proof.tokens, ())),
        read_under="random prompts" if proof is case.best else "a soft prompt" if proof.trained else "the key",
        tokens=tuple(Token(text=form.decode([t]), adapter=round(a, 3), base=round(b, 3)) for t, a, b in zip(*columns)),
    )
    return Finding(
        text=form.text(proof.tokens), key=case.key, methods=tuple(case.methods), seconds=seconds, evidence=evidence
    )
