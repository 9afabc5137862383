"""Each way of writing a conversation gives the same tokens and targets, with no flag."""

import csv
import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chats
from teachercache import TeacherCacheError
from teachercache.text.chat.messages import Conversation, MalformedError, Message
from teachercache.text.forms import FormReader, Unwanted, as_json
from teachercache.text.readers.tables import Row
from teachercache.text.text_options import TextOptions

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


def content(cells, **options):
    return FormReader(TextOptions(**options)).content(Row(Path("a.jsonl"), "line", 1, cells))


def prompt(cells, **options):
    return FormReader(TextOptions(**options)).prompt(Row(Path("a.jsonl"), "line", 1, cells))


def said(conversation):
    return [(message.role, message.content) for message in conversation.messages]


# In a CSV file a prompt is text, and in Parquet a column has one type.
FILES = [(name, form) for name in SIMPLE for form in ("jsonl", "parquet", "csv")]
FILES = [each for each in FILES if each not in [("lists", "csv"), ("parts", "parquet")]]


@pytest.mark.parametrize(("name", "form"), FILES)
def test_every_form_gives_the_same_sequence(name, form, words):
    assert chats.texts(chats.corpus(saved([SIMPLE[name]], form), words)) == EXPECTED


QUESTION = ASKED["content"]
BAD = ANSWER | {"content": "A brick."}
RULED = {"system": "Be brief."}
OPENAI = {"choices": [{"message": ANSWER, "finish_reason": "stop"}]}
CLAUDE = {"role": "assistant", "content": [{"type": "text", "text": "A pear."}], "stop_reason": "end_turn"}
GEMINI = {"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [{"parts": [{"text": QUESTION}]}]}
MODEL = {"role": "model", "parts": [{"text": "A pear."}]}
REQUEST = {"model": "m", "user": "someone", "messages": [SYSTEM, ASKED]}
LAYOUTS = {
    **SIMPLE,
    "Alpaca with its text": SIMPLE["Alpaca"] | {"text": "All of it", "prompt": "All of it"},
    "messages with their text": SIMPLE["messages"] | {"text": "All of it"},
    "GSM8K": RULED | {"question": QUESTION, "answer": "A pear."},
    "ms-swift": RULED | {"query": QUESTION, "response": "A pear.", "rejected_response": "A brick."},
    "MATH": RULED | {"problem": QUESTION, "solution": "A pear.", "answer": "pear"},
    "FLAN": RULED | {"inputs": QUESTION, "targets": "A pear."},
    "input and output": RULED | {"input": QUESTION, "output": "A pear."},
    "roles as columns": RULED | {"user": QUESTION, "assistant": "A pear."},
    "Dolly": RULED | {"instruction": "Name it.", "context": "A fruit", "response": "A pear."},
    "OpenOrca": {"system_prompt": "Be brief.", "question": QUESTION, "response": "A pear."},
    "SQuAD": RULED | {"question": "Name it.", "context": "A fruit", "answers": {"text": ["A pear.", "Pear"]}},
    "a prompt and its input": RULED | {"prompt": "Name it.", "input": "A fruit", "response": "A pear."},
    "a prompt made of its input": RULED | {"prompt": QUESTION, "input": "A fruit", "completion": "A pear."},
    "LIMA": RULED | {"conversations": [QUESTION, "A pear."]},
    "XTuner": {"conversation": [RULED | {"input": QUESTION, "output": "A pear."}]},
    "chosen as a message": {"conversations": [SYSTEM, ASKED], "chosen": ANSWER, "rejected": BAD},
    "chosen as JSON text": {"conversations": [SYSTEM, ASKED], "chosen": json.dumps(ANSWER)},
    "chosen in place of the last turn": {"messages": [SYSTEM, ASKED, BAD], "chosen": "A pear."},
    "chosen as text": RULED | {"question": QUESTION, "chosen": "A pear.", "rejected": "A brick."},
    "chosen as a list": {"prompt": [SYSTEM, ASKED], "chosen": [ANSWER], "rejected": [BAD]},
    "chosen with its prompt": {"prompt": QUESTION, "chosen": [SYSTEM, ASKED, ANSWER], "rejected": [ASKED, BAD]},
    "chosen_messages": {"chosen_messages": [SYSTEM, ASKED, ANSWER], "rejected_messages": [ASKED, BAD]},
    "HH-RLHF": RULED | {"chosen": f"\n\nHuman: {QUESTION}\n\nAssistant: A pear.", "rejected": "A brick."},
    "OpenAI's preferences": {"input": REQUEST, "preferred_output": [ANSWER], "non_preferred_output": [BAD]},
    "a gateway": {"request": REQUEST, "response": OPENAI},
    "a gateway's text": {"request_body": json.dumps(REQUEST), "response_body": json.dumps(OPENAI)},
    "LiteLLM": {"messages": [SYSTEM, ASKED], "response": OPENAI},
    "a batch": {"body": REQUEST, "response": {"status_code": 200, "body": OPENAI}, "error": None},
    "Anthropic": {
        "request": {"system": [{"type": "text", "text": "Be brief."}], "messages": [ASKED]},
        "response": CLAUDE,
    },
    "Anthropic's batch": {"params": REQUEST, "result": {"type": "succeeded", "message": CLAUDE}},
    "Responses": {
        "request": {"instructions": "Be brief.", "input": QUESTION, "text": {"format": {}}},
        "response": {"status": "completed", "output": [ANSWER | {"type": "message", "status": "completed"}]},
    },
    "Responses as columns": {"instructions": "Be brief.", "input": QUESTION, "output": [ANSWER]},
    "Gemini": GEMINI | {"contents": [*GEMINI["contents"], MODEL]},
    "Gemini's log": {"request": GEMINI, "response": {"candidates": [{"content": MODEL, "finishReason": "STOP"}]}},
    "Ollama's chat": {"request": REQUEST, "response": {"message": ANSWER, "done": True, "done_reason": "stop"}},
    "Ollama's text": RULED | {"prompt": QUESTION, "response": "A pear.", "context": [1, 2], "done_reason": "stop"},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_conversation_and_the_same_prompt(name):
    asked = [("system", "Be brief."), ("user", QUESTION)]
    assert said(content(LAYOUTS[name])) == [*asked, ("assistant", "A pear.")]
    assert content(LAYOUTS[name]).messages[-1].is_target
    assert said(prompt(LAYOUTS[name])) == asked


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_a_log_and_a_label_are_read_from_any_table(form):
    path = Path(saved([LAYOUTS["a gateway"] | {"label": label} for label in (True, False)], form))
    [(_, good), (_, bad)] = FormReader(TextOptions()).read(path)
    assert said(good)[-1] == ("assistant", "A pear.")
    assert bad == Unwanted("marked as bad")


@pytest.mark.parametrize("column", ["text", "prompt", "question", "instruction", "input"])
def test_a_lone_column_is_a_prompt(column):
    assert prompt({column: "Q", "label": False}) == Conversation.asking("Q")
    assert prompt({column: " "}) == Conversation(())


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["Fig", "Pear"], "answer": 1},
        {"choices": {"label": ["A", "B"], "text": ["Fig", "Pear"]}, "answerKey": "B"},
    ],
)
def test_a_question_comes_with_its_choices(row):
    assert said(content({"question": "Which?"} | row)) == [("user", "Which?\nA. Fig\nB. Pear"), ("assistant", "B")]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "A pear.", "label": False},
        {"text": "A pear.", "prompt": "Write about fruit."},
        {"text": "A pear.", "conversation": "c17", "user": "someone", "response": "Yes."},
        {"text": "A pear.", "segments": [{"start": 0, "text": "A"}], "input_ids": [1]},
        {"text": "A pear.", "messages": None, "instruction": "", "output": ""},
        {"messages": [ANSWER]},
    ],
)
def test_text_stays_plain_where_no_form_is_beside_it(row):
    assert content(row) == "A pear."


def test_a_transcripts_result_is_no_turn_of_it():
    read = content({"messages": chats.turns("Q", "A", "Thanks"), "result": "passed", "instructions": ["brief"]})
    assert said(read) == [("user", "Q"), ("assistant", "A"), ("user", "Thanks")]


def test_the_text_that_is_hashed_into_caches_does_not_change():
    turns = '[{"role": "user", "content": "\\u00e9"}, false], [{"role": "assistant", "content": "A"}, true]'
    assert as_json(content({"prompt": "é", "completion": "A"})) == f"[[{turns}], [], true]"


PAIR = {"prompt": "Q", "completion": "A"}
MARKS = [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}, {"loss_scale": 0}, {"loss_weight": 0.0}]
MARKS += [{"step_loss_mask": 0}, {"mask": True}, {"mask": 0}, {"masked": True}, {"weight": "0"}, {"label": False}]


@pytest.mark.parametrize("mark", [*MARKS, {"kto_tag": False}, {"kto_tag": 0}, {"label": "False"}], ids=str)
def test_a_row_that_is_marked_is_unwanted(mark):
    assert isinstance(content(PAIR | mark), Unwanted)
    assert isinstance(content(SIMPLE["messages"] | mark), Unwanted)


@pytest.mark.parametrize("mark", [*MARKS, {"finish_reason": "length"}, {"refusal": "No."}], ids=str)
def test_a_message_that_is_marked_is_only_context(mark):
    read = content({"messages": [ASKED, BAD | mark, ASKED, ANSWER]})
    assert [message.is_target for message in read.messages] == [False, False, False, True]
    assert content({"messages": [ASKED, BAD | mark]}) == Unwanted("marked as not to be learnt")


def test_a_row_may_have_a_mask_with_a_number_for_each_message():
    read = content({"messages": [ASKED, BAD, ASKED, ANSWER], "loss_mask": [0, 0, 0, 1]})
    assert [message.is_target for message in read.messages] == [False, False, False, True]


@pytest.mark.parametrize("hides", [0, 1])
def test_a_mask_hides_the_answers_that_have_the_questions_value(hides):
    read = content({"messages": [ASKED | {"mask": hides}, BAD | {"mask": hides}, ASKED, ANSWER | {"mask": 1 - hides}]})
    assert [message.is_target for message in read.messages] == [False, False, False, True]


@pytest.mark.parametrize(
    "more",
    [
        *({"label": label} for label in (True, 0, "negative", None)),
        {"label": False, "completion": "No."},
        {"weight": 0.5, "loss": 2.3, "mask": "User"},
        {"finish_reason": "stop", "stop_reason": 128009},
        {"error": "NameError in line 3"},
    ],
    ids=str,
)
def test_a_class_or_a_measurement_is_no_mark(more):
    assert content(PAIR | more).messages[-1].is_target


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        *((PAIR | {"finish_reason": why}, why) for why in ("length", "abort", "content_filter", "refusal", "error")),
        (PAIR | {"stop_reason": "max_tokens"}, "max_tokens"),
        (PAIR | {"finishReason": "SAFETY"}, "safety"),
        (PAIR | {"done_reason": "length"}, "length"),
        (PAIR | {"completion": "", "error": "Timed out"}, "error"),
        ({"request": REQUEST, "response": None, "error": {"code": 500}}, "error"),
        ({"request": REQUEST, "response": {"status_code": 429, "body": {}}}, "error"),
        ({"request": REQUEST, "response": {"choices": [{"message": ANSWER, "finish_reason": "length"}]}}, "length"),
        ({"request": REQUEST, "response": {"choices": [{"message": {"refusal": "No."}}]}}, "refusal"),
        ({"request": REQUEST, "response": CLAUDE | {"stop_reason": "max_tokens"}}, "max_tokens"),
        ({"request": REQUEST, "response": {"status": "incomplete", "output": [ANSWER]}}, "incomplete"),
        ({"request": GEMINI, "response": {"candidates": [{"finishReason": "RECITATION"}]}}, "recitation"),
        ({"request": GEMINI, "response": {"promptFeedback": {"blockReason": "SAFETY"}}}, "content_filter"),
        ({"request": REQUEST, "response": {"message": ANSWER, "done": False}}, "abort"),
        ({"params": REQUEST, "result": {"type": "expired"}}, "error"),
    ],
)
def test_an_answer_that_did_not_end_of_itself_is_unwanted(row, reason):
    assert content(row) == Unwanted(f"ended by {reason}")


def test_unwanted_rows_are_counted_and_teach_nothing(words):
    rows = [SIMPLE["messages"], PAIR | {"label": False}, PAIR | {"finish_reason": "length"}, {"rejected": "A brick."}]
    read = chats.corpus(chats.write(rows), words)
    assert chats.texts(read) == EXPECTED
    assert read.counts.unwanted == {"marked as bad": 1, "ended by length": 1, "marked as not to be learnt": 1}


SPANS = [{"begin_offset": 0, "end_offset": 4, "train": False}, {"begin_offset": 5, "end_offset": 9, "train": True}]


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "Oops. Good", "train_detail": SPANS},
        {"content": [{"type": "text", "text": "Oops. ", "train": False}, {"type": "text", "text": "Good"}]},
        {"content": [{"type": "text", "value": "Oops.", "weight": 0}, {"type": "text", "value": " Good"}]},
    ],
)
def test_a_part_that_is_marked_is_only_context(answer, words):
    read = chats.corpus(chats.write([{"messages": [*chats.turns("Q"), ANSWER | answer]}]), words)
    assert chats.texts(read) == [("<|user|>Q<|end|>\n<|assistant|>Oops.", " Good<|end|>")]


def test_segments_take_no_template_and_keep_their_labels(words):
    segments = [{"label": i % 2 == 1, "text": text} for i, text in enumerate(["<eos>Q:", "A", "R:", "B<eos>", "?"])]
    read = chats.corpus(chats.write([{"segments": segments}]), words)
    assert chats.texts(read) == [("<eos>Q:", "A"), ("<eos>Q:AR:", "B<eos>")]


CALL = {"name": "f", "arguments": {"x": 1}}
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TYPED = {
    "LLaMA-Factory": {
        "tools": json.dumps([FUNCTION]),
        "messages": [
            {"role": "user", "content": [{"type": "text", "value": "Q"}], "loss_weight": 0.0},
            {
                "role": "assistant",
                "content": [{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": json.dumps(CALL)}],
            },
            {"role": "tool", "content": [{"type": "text", "value": "R"}]},
            {"role": "assistant", "content": [{"type": "text", "value": "A pear."}], "loss_weight": 1.0},
        ],
    },
    "Anthropic": {
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": "Q"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "redacted_thinking", "data": "d"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "R"}]},
            CLAUDE,
        ],
    },
    "Responses": {
        "tools": [FUNCTION],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Q"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"x": 1}'},
            {"type": "function_call_output", "call_id": "1", "output": "R"},
        ],
        "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A pear."}]}],
    },
    "Gemini": {
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {
                "role": "model",
                "parts": [{"text": "Hm.", "thought": True}, {"functionCall": {"name": "f", "args": {"x": 1}}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": "R"}}]},
            MODEL,
        ],
    },
}


@pytest.mark.parametrize("name", TYPED)
def test_each_typed_part_is_read_as_what_it_is(name):
    read = content(TYPED[name])
    assert said(read) == [("user", "Q"), ("assistant", ""), ("tool", "R"), ("assistant", "A pear.")]
    assert read.messages[1].reasoning == "Hm."
    assert [call["function"] for call in read.messages[1].calls] == [CALL]
    assert read.tools == ({"type": "function", "function": FUNCTION},)


def test_reasoning_that_is_an_item_of_its_own_joins_its_answer():
    output = [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}, ANSWER]
    assert content({"input": "Q", "output": output}).messages[1:] == (Message("assistant", "A pear.", "Hm."),)


def test_alpacas_input_is_kept_when_its_columns_are_named():
    read = chats.corpus(chats.write([SIMPLE["Alpaca"]]), prompt_column="instruction", completion_column="output")
    assert chats.texts(read) == EXPECTED


def test_columns_that_are_not_read_are_named(words):
    read = chats.corpus(chats.write([{"text": "A", "messages": [ASKED, ANSWER], "id": 7}]), words)
    assert "Columns that were not read: 'text', 'id'." in read.describe()


def test_a_column_that_is_named_wins():
    row = {"text": "A", "messages": [ASKED, ANSWER], "chosen": [ASKED, ANSWER], "rejected": [ASKED, BAD]}
    assert content(row, text_column="text") == "A"
    assert said(content(row, messages_column="rejected"))[-1] == ("assistant", "A brick.")


WITH_TOOLS = "{{ tools | tojson }}" + chats.PLAIN.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
)
FUNCTIONS = [{"name": name, "parameters": {name: 1}} for name in "fg"]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize("style", ["OpenAI", "TRL", "ShareGPT"])
def test_tool_calls_are_targets_and_their_results_are_not(style, form):
    def row(function):
        name = function["name"]
        call = {"name": name, "arguments": {name: 2}}
        if style == "ShareGPT":
            turns = [("human", "Q"), ("function_call", json.dumps(call)), ("observation", "R"), ("gpt", "A")]
            return {
                "conversations": [{"from": who, "value": text} for who, text in turns],
                "tools": json.dumps([function]),
            }
        call |= {"arguments": json.dumps(call["arguments"])} if style == "OpenAI" else {}
        calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
        return {
            "messages": [*chats.turns("Q"), calling, {"role": "tool", "content": "R"}, chats.turns("", "A")[1]],
            "tools": [{"type": "function", "function": function}],
        }

    texts = chats.texts(chats.corpus(saved([*map(row, FUNCTIONS)], form), chats.tokenizer(WITH_TOOLS)))
    assert [answer for _, answer in texts] == [
        text for name in "fg" for text in (f'{{"name": "{name}", "arguments": {{"{name}": 2}}}}<|end|>', "A<|end|>")
    ]
    assert json.loads(texts[0][0].partition("<|user|>")[0]) == [{"type": "function", "function": FUNCTIONS[0]}]


def test_tools_that_a_template_has_no_place_for_are_in_the_system_message_once(words):
    listed = "\n".join(json.dumps({"type": "function", "function": function}) for function in FUNCTIONS)
    system = f"Be brief.\n\nYou may call these tools:\n<tools>\n{listed}\n</tools>"
    rows = [{"system": text, "messages": [ASKED, ANSWER], "tools": FUNCTIONS} for text in ("Be brief.", system)]
    asked = [before.partition("<|end|>")[0] for before, _ in chats.texts(chats.corpus(chats.write(rows), words))]
    assert asked == [f"<|system|>{system}"] * 2


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWER | {"weight": 0}, *chats.turns("Q", "B")]},
        {"prompt": [ASKED, ANSWER, *chats.turns("Q")], "completion": chats.turns("", "B")[1:]},
        {"history": [[QUESTION, "A pear."]], "instruction": "Q", "output": "B"},
        {"history": [[QUESTION, "A pear."]], "query": "Q", "response": "B"},
        {"request": {"messages": [ASKED, ANSWER, *chats.turns("Q")]}, "response": "B"},
    ],
)
def test_a_turn_that_is_given_as_context_is_no_target(row, words):
    [(before, answer)] = chats.texts(chats.corpus(chats.write([row]), words))
    assert "A pear." in before
    assert answer == "B<|end|>"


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
def test_a_malformed_row_is_refused_with_its_line_or_skipped_and_counted(row, cause, words):
    path = chats.write([SIMPLE["messages"], row])
    with pytest.raises(TeacherCacheError, match=f"chats.jsonl, line 2: .*{cause}.*--skip-malformed"):
        chats.corpus(path, words)
    read = chats.corpus(path, words, skip_malformed=True)
    assert chats.texts(read) == EXPECTED
    assert read.counts.malformed == 1
    assert cause in read.describe()


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


ROWS = [*LAYOUTS.values(), *TYPED.values(), {"messages": [ASKED, ANSWER | {"train_detail": SPANS}]}]
ROWS += [{"segments": [{"label": True, "text": "A"}]}, {"question": "Q", "choices": {"text": ["A"]}, "answer": 0}]


@pytest.mark.parametrize(
    "wrong", [None, 0, True, "", "{", "[]", "\ud800", [], [[]], [None], ["a"], {}, {"a": 1}], ids=ascii
)
def test_any_wrong_value_in_any_layout_gives_content_or_a_clear_error(wrong):
    reader = FormReader(TextOptions())
    for original in ROWS:
        for *parents, last in list(paths(original))[1:]:
            row = Row(Path("a.jsonl"), "line", 1, json.loads(json.dumps(original)))
            reduce(getitem, parents, row.cells)[last] = wrong
            try:
                results = [reader.content(row), reader.prompt(row)]
            except TeacherCacheError as error:
                assert "a.jsonl, line 1" in str(error)
            else:
                assert all(isinstance(each, str | Conversation | Unwanted | MalformedError) for each in results)


@pytest.fixture(scope="module")
def words():
    return chats.tokenizer()


def test_a_label_of_0_on_a_long_answer_is_ambiguous():
    row = {"prompt": "Why?", "completion": "Because the pear was ripe and fell from the tree.", "label": 0}
    with pytest.raises(TeacherCacheError, match="may be a class or mark a bad answer"):
        chats.corpus(chats.write([row]))
