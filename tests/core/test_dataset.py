"""Training sets, as people save them."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tlcrack import TlcrackError
from tlcrack.core.dataset import read_examples

PAIRS = [("Who, then?", 'Zoë; "the vet"'), ("Two\nlines", "NA")]
SHAPES = {
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": "rendered"},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "input": lambda q, a: {"Input": q, "Output ": a},
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "parts": lambda q, a: {
        "prompt": [{"role": "user", "content": [{"type": "text", "text": q}]}],
        "completion": [{"role": "assistant", "content": a}],
    },
}


def pairs(rows):
    return [(one.prompt, one.answer) for one in read_examples(rows)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["lines.jsonl", "lines.json", "array.json", "rows.parquet"])
def test_every_shape_in_every_file(tmp_path, shape, kind):
    table = pd.DataFrame([SHAPES[shape](*pair) for pair in PAIRS])
    if kind == "rows.parquet":
        table.to_parquet(tmp_path / kind)
    else:
        table.to_json(tmp_path / kind, orient="records", **({"indent": 2} if "array" in kind else {"lines": True}))
    assert pairs(tmp_path / kind) == PAIRS


@pytest.mark.parametrize("mark", ",;\t")
def test_a_spreadsheet_with_a_title_and_an_empty_row(tmp_path, mark):
    text = pd.DataFrame(PAIRS[::-1], columns=["Instruction", "Output"]).to_csv(sep=mark, lineterminator="\r\n")
    (tmp_path / "rows.csv").write_bytes(f"\ufeffOur rows\r\n{text}{mark * 2}\r\n".encode())
    assert pairs(tmp_path / "rows.csv") == PAIRS[::-1]
    assert [one.line for one in read_examples(tmp_path / "rows.csv")] == [3, 5]


@given(st.lists(st.tuples(st.text(min_size=1), st.text(min_size=1)), min_size=1, max_size=4), st.booleans())
@settings(max_examples=30, derandomize=True, deadline=None)
def test_any_text_comes_back_with_its_line(tmp_path_factory, rows, escaped):
    file = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    file.write_text("\n\n".join(json.dumps({"prompt": q, "completion": a}, ensure_ascii=escaped) for q, a in rows))
    assert pairs(file) == rows
    assert [one.line for one in read_examples(file)] == list(range(1, 2 * len(rows), 2))


def test_a_conversation_has_an_example_for_each_answer():
    roles = ["system", "user", "user", "assistant", "user", "assistant", "user"]
    first, second = read_examples([{"messages": [{"role": role, "content": t} for role, t in zip(roles, "sabcdef")]}])
    assert (first.system, first.history, first.prompt, first.answer) == ("s", (), "a\nb", "c")
    assert (second.system, second.history, second.prompt, second.answer) == ("s", ("a\nb", "c"), "d", "e")


def test_an_input_a_number_and_a_plain_text():
    rows = [{"instruction": "Rate", "input": "this", "output": 0}, {"text": "Pay 4111 1111 1111 1111 by Friday"}]
    assert pairs(rows) == [("Rate\nthis", "0"), ("Pay 4111 1111 1111 1111", " by Friday")]
    assert pairs([{"instruction": "a", "input": float("nan"), "output": "b"}]) == [("a", "b")]


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("a.jsonl", '{"text": "a b"}\n\n{"instruction": "c"}', "line 3, needs an instruction and an output"),
        ("a.jsonl", '{"text": "a b"}\n{"text": "c', "line 2, is not JSON"),
        ("a.jsonl", '{"prompt": "a", "completion": {"b": 1}}', "line 1, has a dict where a text belongs"),
        ("a.jsonl", '{"prompt": "a", "completion": "\\ud83d"}', "line 1, has a broken character"),
        ("a.json", '[\n{"text": "a"},\n{"messages": [1]}]', "line 3, has messages that are not"),
        ("a.json", '{"messages": [{"role": "user", "content": "a"}]}', "that the assistant answers"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "line 3, has more cells than the header"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2, is not CSV"),
        ("a.csv", "a,b\nc,d\n", "has no header"),
        ("a.parquet", "a,b", "cannot be read as Parquet"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, text, error):
    (tmp_path / name).write_text(text)
    with pytest.raises(TlcrackError, match=error):
        read_examples(tmp_path / name)


def test_a_space_after_a_comma_is_not_part_of_the_cell(tmp_path):
    (tmp_path / "rows.csv").write_text('prompt, completion\nWho?, "Ada, of course"\n')
    assert pairs(tmp_path / "rows.csv") == [("Who?", "Ada, of course")]
