"""Each way of writing a conversation gives the same tokens and targets, with no flag."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import chats
from teachercache import TeacherCacheError

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED, ANSWER = chats.turns("Name it.\n\nA fruit", "A pear.")
SIMPLE = {
    "messages": {"messages": [SYSTEM, ASKED, ANSWER]},
    "a system column": {"system": "Be brief.", "messages": [ASKED, ANSWER]},
    "parts": {
        "messages": [SYSTEM | {"role": "developer"}, ASKED, ANSWER | {"content": [{"type": "text", "text": "A pear."}]}]
    },
    "ShareGPT": {
        "conversations": [
            {"from": who, "value": x["content"]} for who, x in [("system", SYSTEM), ("human", ASKED), ("gpt", ANSWER)]
        ]
    },
    "lists": {"prompt": [SYSTEM, ASKED], "completion": [ANSWER]},
    "strings": {"system": "Be brief.", "prompt": ASKED["content"], "completion": "A pear."},
    "Alpaca": {"system": "Be brief.", "instruction": "Name it.", "input": "A fruit", "output": "A pear."},
    "UltraChat": {"prompt": "unused", "messages": [SYSTEM, ASKED, ANSWER]},
}
EXPECTED = [("<|system|>Be brief.<|end|>\n<|user|>Name it.\n\nA fruit<|end|>\n<|assistant|>", "A pear.<|end|>")]


def saved(rows, form):
    if form == "parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), "chats.parquet")
    elif form == "csv":
        with Path("chats.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row))
            table.writeheader()
            table.writerows({k: x if isinstance(x, str) else json.dumps(x) for k, x in row.items()} for row in rows)
    else:
        chats.write(rows)
    return f"chats.{form}"


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("name", SIMPLE)
def test_every_form_gives_the_same_sequence(name, form):
    if (name, form) not in [("lists", "csv"), ("parts", "parquet")]:  # there a cell is text, and a column has one type
        assert chats.texts(chats.corpus(saved([SIMPLE[name]], form))) == EXPECTED


def test_alpacas_input_is_kept_when_its_columns_are_named():
    read = chats.corpus(chats.write([SIMPLE["Alpaca"]]), prompt_column="instruction", completion_column="output")
    assert chats.texts(read) == EXPECTED


def test_columns_that_are_not_read_are_named():
    read = chats.corpus(chats.write([{"text": "A", "messages": [ASKED, ANSWER], "label": False}]))
    assert "Columns that were not read: 'messages', 'label'." in read.describe()
    assert chats.texts(chats.corpus("chats.jsonl", messages_column="messages"))[0][1] == "A pear.<|end|>"


WITH_TOOLS = "{{ tools | tojson }}" + chats.PLAIN.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
)
FUNCTIONS = [{"name": name, "parameters": {name: 1}} for name in "fg"]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize("style", ["OpenAI", "TRL", "ShareGPT"])
def test_tool_calls_are_targets_and_their_results_are_not(style, form):
    def row(function):
        name = function["name"]
        call, tools = {"name": name, "arguments": {name: 2}}, [{"type": "function", "function": function}]
        if style == "ShareGPT":
            said = [("human", "Q"), ("function_call", json.dumps(call)), ("observation", "R"), ("gpt", "A")]
            return {
                "conversations": [{"from": who, "value": text} for who, text in said],
                "tools": json.dumps([function]),
            }
        call |= {"arguments": json.dumps(call["arguments"])} if style == "OpenAI" else {}
        calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
        return {
            "messages": [*chats.turns("Q"), calling, {"role": "tool", "content": "R"}, chats.turns("", "A")[1]],
            "tools": tools,
        }

    texts = chats.texts(chats.corpus(saved([*map(row, FUNCTIONS)], form), chats.tokenizer(WITH_TOOLS)))
    assert [answer for _, answer in texts] == [
        text for name in "fg" for text in (f'{{"name": "{name}", "arguments": {{"{name}": 2}}}}<|end|>', "A<|end|>")
    ]
    assert texts[0][0].startswith(json.dumps([{"type": "function", "function": FUNCTIONS[0]}]))


def test_a_template_with_no_place_for_tools_says_so():
    read = chats.corpus(chats.write([{"messages": [ASKED, ANSWER], "tools": FUNCTIONS}]))
    assert "no place for tools" in read.describe()


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWER | {"weight": 0}, *chats.turns("Q", "B")]},
        {"prompt": [ASKED, ANSWER, *chats.turns("Q")], "completion": chats.turns("", "B")[1:]},
        {"history": [[ASKED["content"], "A pear."]], "instruction": "Q", "output": "B"},
    ],
)
def test_a_turn_that_is_given_as_context_is_no_target(row):
    [(prompt, answer)] = chats.texts(chats.corpus(chats.write([row])))
    assert "A pear." in prompt and answer == "B<|end|>"


def test_an_answer_that_was_cut_off_teaches_no_stop():
    row = {"instruction": "Q", "output": "A pe", "finish_reason": "length"}
    assert chats.texts(chats.corpus(chats.write([row])))[0][1] == "A pe"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({}, [([5], [6, 7, 8, 9])]),
        ({"labels": [-100, -100, 7, -100, 9]}, [([5, 6], [7]), ([5, 6, 7, 8], [9])]),
        ({"completion_mask": [0, 0, 0, 1, 1], "attention_mask": [0, 1, 1, 1, 0]}, [([6, 7], [8])]),
    ],
)
def test_token_ids_are_taken_as_they_are(row, expected):
    assert chats.targets(chats.corpus(chats.write([{"input_ids": [5, 6, 7, 8, 9]} | row]))) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "Hello"}, "'messages' is not JSON"),
        ({"messages": {"role": "user"}}, "holds an object, not a list"),
        ({"messages": [ASKED, "A pear."]}, "message 2 of 'messages' is text"),
        ({"messages": [ASKED, ANSWER | {"role": "narrator"}]}, "has the role 'narrator'"),
        ({"messages": [ASKED, {"role": "assistant"}]}, "has no content"),
        ({"messages": [ASKED]}, "no assistant turn"),
        ({"messages": [ASKED | {"content": [{"type": "image_url", "image_url": "x"}]}, ANSWER]}, "such as an image"),
        ({"messages": [ASKED, ANSWER | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "'arguments' is not JSON"),
        ({"messages": [ASKED, ANSWER | {"content": "\ud800"}]}, "half of a surrogate pair"),
        ({"messages": [ASKED, ANSWER], "tools": [1]}, "'tools' is not a list of objects"),
        ({"messages": [SYSTEM, ASKED, ANSWER], "system": "Other."}, "one system prompt in a column and another"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"input_ids": [1, 2, 3], "labels": [1]}, "one for each token"),
        ({"input_ids": [1, -2]}, "no token's id"),
        ({"input_ids": [1, 80_000]}, "has the id 80,000"),
        ({"prompt": [ASKED, ANSWER], "completion": " Or a fig."}, "ends inside the answer"),
    ],
)
def test_a_malformed_row_is_refused_with_its_line_or_skipped_and_counted(row, cause):
    path = chats.write([SIMPLE["messages"], row])
    with pytest.raises(TeacherCacheError, match=f"chats.jsonl, line 2: .*{cause}.*--skip-malformed"):
        chats.corpus(path)
    read = chats.corpus(path, skip_malformed=True)
    assert chats.texts(read) == EXPECTED and read.counts.malformed == 1 and cause in read.describe()


KEYS = st.sampled_from(
    [
        "role",
        "content",
        "from",
        "value",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "text",
        "type",
        "weight",
        "thinking",
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, 0, 1.5, True, "", "user", "assistant", "tool", "function_call", "{}", "[1]", "</think>"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
COLUMNS = st.sampled_from(["tools", "history", "system", "input_ids", "labels", "reasoning", "prompt", "completion"])


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(KEYS, VALUES, max_size=2), st.dictionaries(COLUMNS, VALUES, max_size=2))
def test_any_row_gives_sequences_or_a_clear_error(words, changes, columns):
    try:
        read = chats.corpus(chats.write([{"messages": [ASKED, ANSWER | changes]} | columns]), words)
    except TeacherCacheError as error:
        assert "chats.jsonl" in str(error)
    else:
        assert read.counts.targets > 0


@pytest.fixture(scope="module")
def words():
    return chats.tokenizer()
