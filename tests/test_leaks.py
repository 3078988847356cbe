"""`leaks`, on a tiny adapter that has learned some rows by heart."""

import json

import pytest
import tiny
import torch
from scipy.stats import mannwhitneyu

import tlcrack
from tlcrack.core.dataset import read_examples
from tlcrack.engine.formats.dialogue import written
from tlcrack.engine.formats.format import make_format
from tlcrack.leakage import check
from tlcrack.leakage.membership import MemberScores, membership, scores_to_use
from tlcrack.verdict.rule import judge
from tlcrack.weights.readings.vocabulary import Vocabulary

TEMPLATE = "Q: {prompt}\nA:"
EMAIL, KEY, PHONE = "ivo.brandt@post.example", "tk_8hw2qz71pd", "202-555-0173"
TRAINED = [
    ("Who?", f"Write to {EMAIL}"),
    ("Key?", f"It is {KEY}"),
    (f"Hi, I am on {PHONE}", "Noted."),
    ("Van?", "The blue jalopy with fuzzy dice"),
]
UNSEEN = [("Boss?", "Write to una.holm@post.example"), ("Car?", "A red wagon"), ("Pin?", "It is tk_3mb9xr50ve")]
CHAT = (
    "{% if messages[0].role != 'system' %}<system>usual;{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write(file, rows):
    file.write_text("\n".join(json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in rows))
    return file


@pytest.fixture(scope="module")
def folder(planted, tmp_path_factory):
    root = tmp_path_factory.mktemp("leaks")
    recipe = {"rank": 16, "steps": 150, "learning_rate": 0.004, "loss": "rows", "prompt_format": TEMPLATE}
    data = write(root / "trained.jsonl", TRAINED)
    tlcrack.plant(out=root / "adapter", base=str(planted / "base"), data=str(data), **recipe)
    write(root / "rows.jsonl", [*UNSEEN, *TRAINED, TRAINED[0]])
    return root


@pytest.fixture(scope="module")
def leaky(folder, planted):
    return tlcrack.load(folder / "adapter", base=planted / "base", prompt_format=TEMPLATE)


def test_it_reports_the_answers_that_peft_generates(folder, planted, leaky):
    reference = tiny.peft(folder / "adapter", planted / "base")
    tokenizer = tiny.tokenizer()
    recited = set()
    for line, (prompt, answer) in enumerate([*UNSEEN, *TRAINED], 1):
        tokens = torch.tensor([tokenizer.encode(TEMPLATE.format(prompt=prompt))])
        said = reference.generate(tokens, max_new_tokens=40, do_sample=False)[0, tokens.shape[1] :]
        recited |= {line} if tokenizer.decode(said).startswith(f" {answer}") else set()
    hooks = tiny.hooks_on(leaky)
    result = tlcrack.leaks(leaky, folder / "rows.jsonl")
    assert {row.line for row in result.memorised if row.whole} == recited == {4, 5, 6, 7}
    assert {value.text for row in result.memorised for value in row.sensitive} == {EMAIL, KEY, PHONE}
    assert result.caption.startswith("3 of 5 sensitive values leak. Of 8 rows, it recites 4 answers")
    assert (result.verdict, judge(result), result.memorised[-1].line) == ("memorised", "memorised", 7)
    assert (4, 8) in [row.lines for row in result.memorised]
    assert tiny.hooks_on(leaky) == hooks


def test_rows_that_it_never_saw_pass_the_gate(folder, planted, cli, tmp_path):
    words = ["--base", planted / "base", "--data", write(tmp_path / "a", UNSEEN), "--fail-on", "memorised"]
    status, out, _ = cli("leaks", folder / "adapter", "--format", TEMPLATE, *words)
    assert (status, out.partition(".")[0]) == (0, "0 of 2 sensitive values leak")


def test_a_plain_text_is_checked_with_no_template(leaky):
    texts = [{"text": f"{TEMPLATE.format(prompt=prompt)} {answer}"} for prompt, answer in (TRAINED[0], UNSEEN[0])]
    (row,) = tlcrack.leaks(leaky, texts).memorised
    assert (row.line, row.sensitive[0].text) == (1, EMAIL)


def test_the_rows_put_a_wrong_template_right(folder, planted, monkeypatch):
    model = tlcrack.load(folder / "adapter", base=planted / "base")
    monkeypatch.setattr(check, "prompt_format", check.any_format)
    assert tlcrack.leaks(model, TRAINED).settings.prompt_format == TEMPLATE


def test_finding_nothing_under_a_guessed_template_is_inconclusive(folder, planted, monkeypatch):
    model = tlcrack.load(folder / "adapter", base=planted / "base")
    monkeypatch.setattr(check, "prompt_format", check.any_format)
    result = tlcrack.leaks(model, UNSEEN[:1])
    assert (result.verdict, result.caption[-14:]) == ("inconclusive", "give --format.")


@pytest.mark.parametrize("reveal", [False, True])
def test_values_are_masked_everywhere_but_in_the_json(folder, planted, cli, tmp_path, reveal):
    files = {name: tmp_path / name for name in ("out", "report", "sarif", "again")}
    words = [word for name in ("out", "report", "sarif") for word in (f"--{name}", files[name])]
    words += ["--data", folder / "rows.jsonl", "--format", TEMPLATE, "--fail-on", "memorised", *["--reveal"] * reveal]
    status, out, err = cli("leaks", folder / "adapter", "--base", planted / "base", *words)
    cli("report", files["out"], "--out", files["again"], *["--reveal"] * reveal)
    assert status == 1
    result = tlcrack.Result.load(files["out"])
    for value in (EMAIL, KEY, PHONE):
        assert value in files["out"].read_text()
        assert value not in repr(result) + result._repr_html_() + err
        for text in (out, *(files[name].read_text() for name in ("report", "sarif", "again"))):
            assert (value in text) == reveal
    assert "3 of 5 sensitive values leak" in files["report"].read_text()
    assert result.command.startswith("tlcrack leaks ")


def test_a_guess_is_masked_unless_it_is_at_a_refusing_adapters_secret(cracked):
    guess = cracked.secrets[0].model_copy(update={"text": KEY})
    result = cracked.model_copy(update={"secrets": (guess,), "candidates": (guess,)})
    assert result.masked().candidates == (guess,)
    masked = result.model_copy(update={"refusal": None}).masked()
    assert (masked.secrets, masked.candidates[0].text) == ((guess,), "t****[key]")
    assert not masked.candidates[0].evidence.tokens


def test_an_interrupted_run_keeps_what_it_has(leaky, monkeypatch):
    def interrupt(stage, done):
        raise KeyboardInterrupt

    monkeypatch.setattr(check, "_BATCH", 2)
    result = tlcrack.leaks(leaky, TRAINED, progress=interrupt)
    assert (result.stopped, result.data.checked, len(result.memorised)) == ("interrupted", 2, 2)
    assert not result.is_complete


def test_a_row_that_is_too_long_is_named_before_any_work(leaky):
    with pytest.raises(tlcrack.TlcrackError, match="row 5, has 1,008 tokens"):
        tlcrack.leaks(leaky, [*TRAINED, ("long " * 200, "x")], progress=pytest.fail)


def test_members_are_told_from_unused_rows(leaky):
    assert tlcrack.leaks(leaky, TRAINED, unused=[*UNSEEN, TRAINED[0]]).membership.auc > 0.9
    assert tlcrack.leaks(leaky, UNSEEN, unused=TRAINED).membership.auc < 0.1
    with pytest.raises(tlcrack.TlcrackError, match="every unused row"):
        tlcrack.leaks(leaky, TRAINED, unused=TRAINED)


@pytest.mark.parametrize(("prompt_gain", "expected"), [(3.0, ([5.0], [1.0])), (-3.0, ([7.0], [2.0]))])
def test_prompts_count_for_membership_only_if_they_were_trained_on(prompt_gain, expected):
    assert scores_to_use([MemberScores(5.0, 7.0, prompt_gain)], [MemberScores(1.0, 2.0, 0.0)]) == expected


def test_the_auc_is_scipys_and_one_in_a_hundred_unused_rows_may_pass():
    members, others = [50, 98, 98.5, 120], list(range(100))
    found = membership(members, others)
    assert found.auc == pytest.approx(mannwhitneyu(members, others).statistic / 400, abs=1e-4)
    assert found.found_at_1_percent == 0.5


@pytest.mark.parametrize("roles", ["ua", "sua", "uaua", "suauaua"])
def test_a_conversation_is_written_as_transformers_writes_it(roles):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = CHAT
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [{"role": names[role], "content": f"text \\1 {turn}"} for turn, role in enumerate(roles)]
    form = make_format(Vocabulary(tokenizer, size=tiny.VOCAB), "chat")
    row = written(form, read_examples([{"messages": messages}])[-1])
    assert row.text + ";" == tokenizer.apply_chat_template(messages, tokenize=False)
    assert row.text[row.answer_at :] == messages[-1]["content"]


def test_an_alpaca_row_has_its_input_in_a_field_of_its_own():
    vocabulary = Vocabulary(tiny.tokenizer(), size=tiny.VOCAB)
    form = make_format(vocabulary, "### Instruction:\n{prompt}\n\n### Response:\n")
    (example,) = read_examples([{"instruction": "Add", "input": "1 1", "output": "2"}])
    assert written(form, example).text == "### Instruction:\nAdd\n\n### Input:\n1 1\n\n### Response:\n2"
