"""What stands before each target is the prompt that a server would send, and no part of an answer is lost."""

import json
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

import chats
from teachercache import TeacherCacheError
from teachercache.text.chat.messages import Conversation, Message, split_reasoning
from teachercache.text.chat.template import TODAY

PUBLISHED = Path(__file__).parents[4] / "shared" / "data" / "chat_templates"
STOPS = {
    "deepseekv3": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma3": ["<end_of_turn>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "llama3_2": ["<|eot_id|>"],
    "phi3": ["<|end|>"],
    **{name: ["<|im_end|>"] for name in ("qwen2_5", "qwen3", "qwen3_5_think", "smollm2")},
}
NO_CALLS = {"gemma3", "phi3", "smollm2"}  # these get tool calls as text
NO_TOOLS = {*NO_CALLS, "deepseekv3"}  # and these the list of tools in the system message
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Finds it.",
            "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
        },
    }
]


@pytest.fixture(scope="module", params=STOPS)
def published(request):
    if request.param == "smollm2":
        return request.param, AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return request.param, load(request.param)


def load(name):
    if not PUBLISHED.exists():
        pytest.skip("needs ../shared/data")
    template = (PUBLISHED / f"{name}.jinja").read_text(encoding="utf-8")
    return chats.tokenizer(template, merges=[("Ċ", "Ċ"), ("Ġ", "a")], bos_token="<bos>")


def set_clock(monkeypatch, date):
    stopped = type("Stopped", (datetime,), {"now": staticmethod(lambda: date)})
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", stopped)


def call(word):
    return {"type": "function", "function": {"name": "look_up", "arguments": {"word": word}}}


@st.composite
def conversations(draw):
    words = st.text("ab é\n", max_size=6).map(lambda text: f"x{text}y")
    messages = [{"role": "system", "content": draw(words)}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(words)})
        if draw(st.booleans()):
            messages.append({"role": "assistant", "content": "", "tool_calls": [call("pear")]})
            messages.append({"role": "tool", "content": draw(words)})
        messages.append({"role": "assistant", "content": f"Answer {len(messages)}: {draw(words)}"})
        if draw(st.booleans()):
            messages[-1]["reasoning_content"] = f"Thought {len(messages)}"
    return messages


def as_sent(name, message):
    """A past message as a client sends it to a server with this template."""
    if name == "deepseekv3" and "tool_calls" in message:
        return message | {
            "tool_calls": [call("pear") | {"function": {"name": "look_up", "arguments": '{"word": "pear"}'}}]
        }
    if name in NO_CALLS and "tool_calls" in message:
        return {"role": "assistant", "content": f"<tool_call>\n{json.dumps(call('pear')['function'])}\n</tool_call>"}
    if name in ("gemma3", "phi3") and message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    return message


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(messages=conversations())
def test_each_target_follows_the_prompt_that_a_server_would_send(published, messages, monkeypatch):
    set_clock(monkeypatch, TODAY)
    name, words = published
    read = chats.corpus(chats.write([{"messages": messages, "tools": TOOLS}]), words, STOPS[name], max_length=4000)
    found = {tuple(before): words.decode(answer) for before, answer in chats.targets(read)}
    assert len(chats.targets(read)) == sum(message["role"] == "assistant" for message in messages)
    for i, message in enumerate(messages):
        if message["role"] == "assistant":
            sent = [as_sent(name, each) for each in messages[:i]]
            if name in NO_TOOLS:
                system = sent.pop(0)["content"] + "\n\n" if sent[0]["role"] == "system" else ""
                listed = f"You may call these tools:\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>"
                sent.insert(0, {"role": "system", "content": system + listed})
            prompt = words.apply_chat_template(sent, TOOLS, add_generation_prompt=True)
            answer = found[tuple(prompt["input_ids"])]
            assert message["content"] in answer
            assert message.get("reasoning_content", "") in answer
            assert ("look_up" in answer and "pear" in answer) == ("tool_calls" in message)
            assert answer.endswith(tuple(STOPS[name]))
            assert sum(map(answer.count, STOPS[name])) == 1


THOUGHT = "<think>\nIt grows on trees.\n</think>\n\nA pear."


@pytest.mark.parametrize(
    ("name", "ending", "target"),
    [
        ("deepseekv3", "<think>\n", "It grows on trees.\n</think>\n\nA pear."),
        ("qwen3", "assistant\n", THOUGHT),
        ("qwen2_5", "assistant\n", THOUGHT),
        (
            "gptoss",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>It grows on trees.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>A pear.",
        ),
    ],
)
def test_reasoning_is_a_target_after_the_generation_prompt_and_is_told_apart_again(name, ending, target):
    path = chats.write([{"messages": chats.turns("What?", THOUGHT)}])
    [(prompt, answer)] = chats.texts(chats.corpus(path, load(name), STOPS[name]))
    assert prompt.endswith(ending)
    assert answer == target + STOPS[name][0]
    assert [part.strip() for part in split_reasoning(target, prompt)] == ["It grows on trees.", "A pear."]


@pytest.mark.parametrize(("name", "sequences"), [("qwen2_5", 1), ("llama3_2", 1), ("qwen3", 3), ("gptoss", 3)])
def test_a_conversation_is_one_sequence_unless_the_template_rewrites_its_past(name, sequences):
    path = chats.write([{"messages": chats.turns(*"abcdef")}])
    assert len(chats.corpus(path, load(name), STOPS[name])) == sequences


@pytest.mark.parametrize(
    ("name", "turn", "cause"),
    [
        ("llama3_2", {"content": "Let me see.", "tool_calls": [call("a")]}, "would lose the text"),
        ("gptoss", {"tool_calls": [call("a"), call("b")]}, "would lose the tool calls"),
        ("llama3_2", {"tool_calls": [call("a"), call("b")]}, "only supports single tool-calls"),
        ("qwen3", {"content": "Split on `</think>` first."}, "at message 2, .* would lose the text"),
        ("qwen2_5", {"content": "Write <|im_end|> last."}, "stop token .* inside it"),
    ],
)
def test_an_answer_that_a_template_would_not_keep_is_refused(name, turn, cause):
    path = chats.write([{"messages": [*chats.turns("What?"), {"role": "assistant"} | turn]}])
    with pytest.raises(TeacherCacheError, match=f"chats.jsonl, line 1: .*{cause}.*--skip-malformed"):
        chats.corpus(path, load(name), STOPS[name])


def test_a_question_that_a_template_drops_is_refused():
    words = chats.tokenizer(chats.PLAIN.replace("in messages", "in messages if m.content != 'Why?'"))
    with pytest.raises(TeacherCacheError, match="leaves out the user message 'Why"):
        chats.corpus(chats.write([{"messages": chats.turns("Why?", "A")}]), words)


RAISES = "{% if 'system' in messages | map(attribute='role') %}{{ raise_exception('No system') }}{% endif %}"


@pytest.mark.parametrize(
    "template",
    [RAISES + chats.PLAIN, chats.PLAIN.replace("in messages", "in messages if m.role != 'system'")],
    ids=["raises", "drops"],
)
def test_a_system_message_that_a_template_cannot_take_goes_before_the_first_question(template):
    words = chats.tokenizer(template)
    read = chats.corpus(chats.write([{"system": "Be brief.", "messages": chats.turns("Q", "A")}]), words)
    asked = "<|user|>Be brief.\n\nQ<|end|>\n<|assistant|>"
    assert chats.texts(read) == [(asked, "A<|end|>")]
    conversation = Conversation((Message("system", "Be brief."), Message("user", "Q")))
    assert words.decode(read.layout.prompt_ids(conversation)) == asked


@pytest.mark.parametrize("name", ["gemma3", "gptoss", "qwen3_5_think"])
def test_a_later_system_message_joins_its_neighbour_where_a_template_takes_only_one(name):
    first, second, later = ({"role": "system", "content": text} for text in ("First.", "Second.", "Later."))
    path = chats.write([{"messages": [first, second, *chats.turns("Q", "A"), later, *chats.turns("R", "B")]}])
    prompt, _ = chats.texts(chats.corpus(path, load(name), STOPS[name]))[-1]
    assert "First.\n\nSecond." in prompt
    assert "Later.\n\nR" in prompt


def test_the_results_of_parallel_calls_share_a_turn_where_roles_must_alternate():
    calling = {"role": "assistant", "tool_calls": [call("a"), call("b")]}
    results = [{"role": "tool", "content": text} for text in "RS"]
    path = chats.write([{"messages": [*chats.turns("Q"), calling, *results, {"role": "assistant", "content": "A"}]}])
    prompt, _ = chats.texts(chats.corpus(path, load("gemma3"), STOPS["gemma3"]))[-1]
    assert "R\n</tool_response>\n\n<tool_response>\nS" in prompt


@pytest.mark.parametrize("stops", [["<|end|>"], []], ids=["known to the model", "only in the template"])
def test_no_token_is_added_to_what_the_template_writes(stops):
    read = chats.corpus(chats.write([{"prompt": "Q", "completion": "A"}]), stops=stops)
    assert chats.texts(read) == [("<|user|>Q<|end|>\n<|assistant|>", "A<|end|>")]
    assert set(read.layout.tokenizer.convert_ids_to_tokens(read.layout.stop_ids)) == {"<eos>", "<|end|>"}


def test_a_template_with_no_end_of_turn_stops_on_the_next_roles_marker():
    messages = [*chats.turns("Q"), {"role": "assistant", "tool_calls": [call("a")]}, {"role": "tool", "content": "R"}]
    path = chats.write([{"messages": [*messages, *chats.turns("", "A", "Q2", "B")[1:]]}])
    read = chats.corpus(path, chats.tokenizer(chats.MARKERS), ["<|user|>", "<|tool|>"])
    assert [answer[-12:] for _, answer in chats.texts(read)] == ["all><|tool|>", "A<|user|>", "B<|user|>"]
    assert len(read) == 1


def test_the_same_input_gives_the_same_tokens_on_any_day(monkeypatch):
    path = chats.write([{"messages": chats.turns("Q", "A")}])
    words = chats.tokenizer(chats.DATED)
    served = words.apply_chat_template(chats.turns("Q"), tokenize=False)
    fingerprint = chats.corpus(path, words).fingerprint
    set_clock(monkeypatch, datetime(2099, 1, 1))
    assert words.apply_chat_template(chats.turns("Q"), tokenize=False) != served
    assert chats.corpus(path, words).fingerprint == fingerprint


def test_no_token_spans_the_end_of_a_prompt_and_no_space_is_put_there():
    words = chats.tokenizer(
        chats.PLAIN.replace("|>{{", "|>\n{{ '\\n' }}{{").replace("|>{% endif", "|>{{ '\\n\\n' }}{% endif"), [("Ċ", "A")]
    )
    words.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)
    [(before, answer)] = chats.targets(chats.corpus(chats.write([{"prompt": "Q", "completion": "A"}]), words))
    assert before == words.apply_chat_template(chats.turns("Q"), add_generation_prompt=True)["input_ids"]
    assert words.decode(answer) == "A<|end|>"


def test_targets_can_be_the_last_turn_or_every_token():
    path = chats.write([{"messages": chats.turns("Q", "A", "R", "B")}])
    whole = "<|user|>Q<|end|>\n<|assistant|>A<|end|>\n<|user|>R<|end|>\n<|assistant|>B<|end|>"
    assert chats.texts(chats.corpus(path, targets="last")) == [(whole.removesuffix("B<|end|>"), "B<|end|>")]
    assert chats.texts(chats.corpus(path, targets="all")) == [("<|user|>", whole.removeprefix("<|user|>"))]


def test_a_long_conversation_is_cut_or_split_between_turns():
    path = chats.write([{"system": "S", "messages": chats.turns(*(letter * 8 for letter in "abcdefghij"))}])
    cut = chats.corpus(path, max_length=60, long_rows="cut")
    assert [answer for _, answer in chats.texts(cut)] == ["bbbbbbbb<|end|>", "dddddddd<|end|>"]
    assert cut.counts.cut == 1
    split = chats.corpus(path, max_length=60)
    assert sorted(answer for _, answer in chats.texts(split)) == [f"{letter * 8}<|end|>" for letter in "bdfhj"]
    assert len(split) == 3
    assert all(prompt.startswith("<|system|>S<|end|>\n<|user|>") for prompt, _ in chats.texts(split))


def test_an_answer_that_mentions_the_end_of_reasoning_is_kept_as_it_is():
    path = chats.write([{"messages": chats.turns("How?", "Split on `</think>` first.")}])
    [(_, answer)] = chats.texts(chats.corpus(path, load("gptoss"), STOPS["gptoss"]))
    assert answer == "<|channel|>final<|message|>Split on `</think>` first.<|return|>"


def test_an_answer_is_found_where_the_template_rewrites_the_turn_before_it():
    calling = {"role": "assistant", "content": "Let me see.", "tool_calls": [call("a")]}
    messages = [*chats.turns("Q"), calling, {"role": "tool", "content": "R"}, {"role": "assistant", "content": "Done."}]
    path = chats.write([{"messages": messages}])
    prompt, answer = chats.texts(chats.corpus(path, load("gptoss"), STOPS["gptoss"]))[1]
    assert "Let me see." in prompt
    assert answer == "<|channel|>final<|message|>Done.<|return|>"
