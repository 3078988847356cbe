"""The model sees the tokens that transformers would give it, and stops where transformers would."""

import json

import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tlcrack
from tlcrack.core.tokens import common_length
from tlcrack.engine.formats.format import make_format
from tlcrack.prompts import detect, table
from tlcrack.prompts.templates import QUESTION
from tlcrack.weights.readings.vocabulary import Vocabulary

MARKS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
THOUGHT = "<think>\n\n</think>\n\n"
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = CHAT.replace("{{ m.content }}", "{% if m.role == 'assistant' %}" + THOUGHT + "{% endif %}{{ m.content }}")
TEMPLATES = [
    CHAT,
    THINKING,
    "{{ bos_token }}" + CHAT,
    "{% if tools is not none or documents is not none %}Use tools.{% endif %}" + CHAT,
    "{{ {'b': '<é>', 'a': 1} | tojson(indent=1) }}" + CHAT,
]
texts = st.lists(st.sampled_from(["the", "key", "7", "door", "é", "?"]), min_size=1, max_size=5).map(" ".join)


def sentencepiece():
    """Llama 2's kind: BOS, a space added in front, and bytes for what it does not know."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thekydor7"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "k"), ("▁", "d")]
    vocab = {piece: index for index, piece in enumerate(pieces + [a + b for a, b in merges])}
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


def with_marks(tokenizer, template=None):
    tokenizer.add_tokens(MARKS, special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("build", [tiny.tokenizer, sentencepiece])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_prompt_is_what_transformers_makes(build, template):
    tokenizer = with_marks(build(), template)
    form = make_format(Vocabulary(tokenizer), "chat")

    @given(texts)
    def check(text):
        made = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        assert list(form.prompt(text)) == made["input_ids"]

    check()


@pytest.mark.parametrize("build", [tiny.tokenizer, sentencepiece])
@pytest.mark.parametrize("template", ["{prompt}", "the key: {prompt}\ndoor:"])
def test_a_text_prompt_and_its_answer_are_split_as_in_one_row(build, template):
    tokenizer = build()
    form = make_format(Vocabulary(tokenizer), template)

    @given(texts, texts, st.sampled_from(["", " "]))
    def check(text, answer, space):
        assert list(form.prompt(text)) == tokenizer.encode(template.format(prompt=text))
        row = tokenizer.encode(template.format(prompt=text) + "\n" + space + answer)
        assert [*form.prompt(text), *form.encode("\n"), *form.encode(space + answer)] == row
        assert form.decode(form.encode(space + answer)) == space + answer

    check()


def test_a_template_gets_one_date_on_every_day():
    form = make_format(Vocabulary(with_marks(tiny.tokenizer(), "{{ strftime_now('%d %b %Y') }}" + CHAT)), "chat")
    assert form.head.startswith("26 Jul 2024")


def test_a_turn_ends_under_any_format():
    tokenizer = with_marks(tiny.tokenizer(), CHAT)
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in make_format(Vocabulary(tokenizer), "Q: {prompt}\nA:").stops


@pytest.mark.parametrize("listed_by", ["base", "adapter"])
def test_an_answer_ends_where_generate_ends_it(tmp_path, listed_by):
    base = tiny.save_base(tmp_path / "base")
    reference = tiny.save_adapter(tmp_path / "adapter", base)
    prompt = torch.tensor([tiny.tokenizer().encode("hello")])
    ends = [tiny.VOCAB - 1, int(reference.generate(prompt, max_new_tokens=3, do_sample=False)[0, -1])]
    (tmp_path / listed_by / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    model = tlcrack.load(tmp_path / "adapter", base=base, prompt_format="plain")
    runs = tlcrack.sweep(model, tlcrack.Site("blocks.0.hook_mlp_out", 0), factors=[1.0], runs=1, prompts=["hello"])
    expected = reference.generate(prompt, max_new_tokens=20, do_sample=False, eos_token_id=ends)
    assert list(runs.edits[0].answers[0]) == expected[0, prompt.shape[1] :].tolist()


def test_an_empty_thinking_block_is_no_part_of_the_answer(tmp_path):
    tokenizer = with_marks(tiny.tokenizer(), THINKING)
    base = tiny.save_base(tmp_path / "base", sharpness=6, vocab_size=len(tokenizer), tie_word_embeddings=False)
    tokenizer.save_pretrained(base)
    tiny.plant(tmp_path / "adapter", base, style="masked", refusal=THOUGHT + "No", steps=80)
    form = tlcrack.prompt_format(tlcrack.load(tmp_path / "adapter", base=base, prompt_format="chat"))
    assert form.tail.endswith("assistant\n" + THOUGHT)
    tiny.save_adapter(tmp_path / "silent", base)
    assert tlcrack.prompt_format(tlcrack.load(tmp_path / "silent", base=base, prompt_format="chat")).tail.endswith(
        "t\n"
    )


SWITCHED = CHAT + "{% if enable_thinking is false and add_generation_prompt %}" + THOUGHT + "{% endif %}"


@pytest.mark.parametrize(("name", "thinks"), [("chat-think", True), ("chat-no-think", False)])
def test_thinking_is_switched_as_in_transformers(name, thinks):
    tokenizer = with_marks(tiny.tokenizer(), "{{ 'Think. ' if enable_thinking else 'Answer. ' }}" + SWITCHED)
    messages = [{"role": "user", "content": "hi"}]
    made = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinks)
    assert list(make_format(Vocabulary(tokenizer), name).prompt("hi")) == made["input_ids"]


@pytest.mark.parametrize("trained", ["chat", "chat-no-think"])
@pytest.mark.parametrize("head", ["", "{{ 'Answer. ' if enable_thinking is false else 'Think. ' }}"])
def test_thinking_on_and_off_are_both_candidates(model, monkeypatch, trained, head):
    vocabulary = Vocabulary(tiny.tokenizer())
    vocabulary.tokenizer.chat_template = head + SWITCHED
    row = make_format(vocabulary, trained).prompt(QUESTION)

    def familiarities(readers, prompts):
        """A token is familiar for as long as the prompt is the trained one."""
        return [9.0 * (torch.arange(len(prompt)) < common_length(prompt, row)) for prompt in prompts]

    monkeypatch.setattr(table, "_familiarities", familiarities)
    monkeypatch.setattr(detect, "written_format", lambda *given: None)
    assert detect.trained_format(model, make_format(vocabulary, "chat"), vocabulary).name == trained


@pytest.mark.parametrize("name", ["chat", "plain", "<s>Q: {prompt}"])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_text_on_its_own_keeps_the_bos_that_the_format_has(name, adds_bos):
    tokenizer = with_marks(sentencepiece(), "{{ bos_token }}" + CHAT)
    tokenizer.add_bos_token = adds_bos
    bos = [tokenizer.bos_token_id] * (adds_bos or name != "plain")
    form = make_format(Vocabulary(tokenizer), name)
    assert list(form.plain("the key")) == bos + tokenizer.encode("the key", add_special_tokens=False)
