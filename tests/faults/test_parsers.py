"""Each parser of ours gets sound input with a few values changed, and gives a right result or a TeacherCacheError."""

import copy
import datetime
import json
import math
import re
import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import chats
from teachercache import TeacherCache, TeacherCacheError
from teachercache.cache.store.arrays import ArrayReader, ArrayWriter, Encoding
from teachercache.cache.store.folder import Folder
from teachercache.results.run_folder import fits_as_name
from teachercache.runtime.hashes import digest
from teachercache.storage.seals import sealed_json
from teachercache.text.readers.sources import find_sources
from teachercache.train import TrainConfig
from teachercache.train.sweeps.cells import read_cells

NUMBERS = [0, 1, -1, 2, 1.5, 2**31, 2**63, 10**400, math.nan, math.inf, True, False]
TEXTS = ["", " ", "x", "\0", "\ud800", "x" * 5000, "{}", "[1]", "[[]]", "..", "/", "~nobody-here/x", "$", "a://b"]
SHAPES = [None, [], {}, [None], [[]], [{}], [1], ["x"], {"x": 1}, [["x", "x"]]]
DELETED = object()
in_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def places(value):
    """The path to every value inside a document."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (key,)
        yield from ((key, *rest) for rest in places(item))


def changed(document, place, value):
    inner = document = copy.deepcopy(document)
    for key in place[:-1]:
        inner = inner[key]
    if value is DELETED:
        del inner[place[-1]]
    else:
        inner[place[-1]] = value
    return document


@st.composite
def mutants(draw, document, values=()):
    for _ in range(draw(st.integers(1, 2))):
        if choices := list(places(document)):
            value = draw(st.sampled_from([DELETED, *NUMBERS, *TEXTS, *SHAPES, *values]))
            document = changed(document, draw(st.sampled_from(choices)), value)
    return document


@contextmanager
def or_an_error_naming(name):
    try:
        yield
    except TeacherCacheError as error:
        assert name in str(error)


# Each word in capitals is one that a student must be shown.
CALL = {"id": "1", "type": "function", "function": {"name": "FIND", "arguments": '{"word": "PEAR"}'}}
OPENAI = [
    {"role": "system", "content": "RULE"},
    {"role": "user", "content": [{"type": "text", "text": "FIRST"}], "name": "a"},
    {"role": "assistant", "content": "WAIT", "tool_calls": [CALL], "reasoning_content": "hm", "weight": 1},
    {"role": "tool", "content": "FOUND", "tool_call_id": "1"},
]
SHAREGPT = [("human", "FIRST"), ("function_call", json.dumps(CALL["function"])), ("observation", "FOUND")]
END = chats.turns("QUESTION", "ANSWER")
CONVERSATIONS = [
    {"messages": [*OPENAI, *END], "tools": [{"type": "function", "function": {"name": "f"}}], "finish_reason": "stop"},
    {"conversations": [*({"from": who, "value": x} for who, x in SHAREGPT), *END], "system": "RULE", "tools": "[]"},
    {"prompt": [*OPENAI, END[0]], "completion": END[1:], "reasoning": "hm"},
    {"instruction": "QUESTION", "input": "MORE", "history": [["FIRST", "EARLIER"]], "output": "ANSWER"},
]
ROLES = ["user", "assistant", "tool", "system", "<|end|>", "<think>", "</think>"]


@pytest.fixture(scope="module")
def tokenizers():
    return [chats.tokenizer(template) for template in (chats.PLAIN, chats.MARKERS, None)]


@in_a_folder
@example(CONVERSATIONS[0], 0)
@example(CONVERSATIONS[1], 0)
@example(CONVERSATIONS[2], 0)
@example(CONVERSATIONS[3], 0)
@example(CONVERSATIONS[3] | {"instruction": ["x"]}, 0)
@given(st.sampled_from(CONVERSATIONS).flatmap(lambda row: mutants(row, ROLES)), st.integers(0, 2))
def test_a_conversation_is_refused_or_loses_no_word(tokenizers, row, template):
    with or_an_error_naming("chats.jsonl") if row not in CONVERSATIONS else nullcontext():
        read = chats.corpus(chats.write([row]), tokenizers[template], max_length=20_000)
        pairs = chats.texts(read)
        assert pairs
        assert all(target for _, target in pairs)
        if any("ANSWER" in target for _, target in pairs):  # messages after the last answer have no use
            shown = "".join(map("".join, pairs))
            assert [word for word in re.findall("[A-Z]{4,}", json.dumps(row)) if word not in shown] == []


@in_a_folder
@given(mutants({"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "attention_mask": [1, 1, 1]}, [-100, [0, 0, 0]]))
def test_token_ids_are_refused_or_kept_in_their_order(tokenizers, row):
    with or_an_error_naming("chats.jsonl"):
        [sequence] = chats.corpus(chats.write([row]), tokenizers[0]).read(0, 1)
        given_ids = iter(row["input_ids"])
        assert all(token in given_ids for token in sequence.arrays["input_ids"].tolist())


def everything_in(location):
    cache = TeacherCache.open(location)
    json.dumps([cache.info(), cache.verify()])
    return [(batch.input_ids, batch.labels) for batch in cache.loader(64)], cache[len(cache) - 1].top_logprobs


@pytest.fixture(scope="module")
def sound(caches):
    return everything_in(caches["sampled"])


@pytest.mark.parametrize("name", ["manifest.json", "parts/00000/manifest.json"])
@in_a_folder
@given(data=st.data())
def test_a_manifest_with_a_right_hash_is_refused_or_gives_the_same_records(caches, sound, name, data):
    if not Path("cache").exists():
        shutil.copytree(caches["sampled"], "cache")
    content = json.loads((caches["sampled"] / name).read_bytes())
    del content["seal"]
    content = data.draw(mutants(content))
    Path("cache", name).write_bytes(sealed_json(content, Path(name).name))
    with or_an_error_naming("cache"):
        batches, last = everything_in("cache")
        assert torch.equal(last, sound[1])
        # The size of a block changes the order.
        for ours, theirs in zip(zip(*batches, strict=True), zip(*sound[0], strict=True), strict=True):
            assert torch.equal(torch.cat(ours, 1).sort().values, torch.cat(theirs, 1).sort().values)


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """An array of four chunks."""
    root = tmp_path_factory.mktemp("shard")
    encoding = Encoding(dtype="int64", row_shape=(256,))
    rows = np.random.default_rng(0).integers(0, 99, (30, 256))
    writer = ArrayWriter(root / "a", encoding, len(rows), 1)
    writer.append(rows)
    stored = writer.finish()
    return root, encoding, stored, rows, (root / "a/c/0/0").read_bytes()


SHIFTS = st.sampled_from([1, -1, 16, 2**31, 2**63, -(2**63)]) | st.integers(-3000, 3000)


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7), SHIFTS), max_size=2), st.integers(-20, 20), st.data())
def test_a_shards_index_with_a_right_hash_is_refused_or_gives_the_same_rows(shard, moves, extra, data):
    root, encoding, stored, rows, content = shard
    entries = np.frombuffer(content[-64:], "<u8").tolist()
    for taker, giver, amount in moves:  # the sum stays, as a reader checks it
        entries[taker] += amount
        entries[giver] -= amount
    index = np.array([entry % 2**64 for entry in entries], "<u8").tobytes()
    index = data.draw(st.sampled_from([index, (index + bytes(20))[: 64 + extra]]))
    (root / "a/c/0/0").write_bytes(content[:-64] + index)
    forged = stored.model_copy(update={"index_hash": digest(index[:65])})
    start = data.draw(st.integers(0, 29))
    with or_an_error_naming("a/c/0/0"):
        assert np.array_equal(ArrayReader(Folder(root), "a", encoding, forged).read(start, 30), rows[start:])


@in_a_folder
@example([{"filename": "../outside.arrow"}])
@example([])
@given(mutants([{"filename": f"data-0000{n}-of-00002.arrow"} for n in range(2)]))
def test_the_index_of_a_saved_data_set_is_refused_or_names_files_inside_it(listed):
    index = Path("saved/state.json")
    if not index.exists():
        datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk("saved", num_shards=2)
        shutil.copy("saved/data-00000-of-00002.arrow", "outside.arrow")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_data_files": listed}))
    with or_an_error_naming("saved"):
        found = find_sources("saved")
        assert len(found) == len(listed)
        assert set(found) <= set(Path("saved").glob("*.arrow"))


SWEEP = {
    "name": "study",
    "corpus": ["a.txt"],
    "teacher": "teacher",
    "cache": {"top_k": 8, "out": "cache", "template_var": ["a=1"]},
    "train": {"student": "tiny", "steps": 4, "validation": "package:demo.dev", "pairs": "pairs.tsv"},
    "eval": {"perplexity": "b.txt"},
    "grid": [{"kd": ["none", "logits"], "lr": [0.1, 0.2]}, {"seed": [1], "teacher": "other", "cache.limit": 5}],
    "override": [{"when": {"kd": "none"}, "batch_size": 2}],
}


def toml(value):
    """TOML has no null, so that stands for an integer with more digits than Python reads."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value) if isinstance(value, str | bool) else "1" * 5000 if value is None else str(value)


@in_a_folder
@example(SWEEP)
@example(SWEEP | {"corpus": []})
@example(SWEEP | {"corpus": "~nobody-here/x", "teacher": "x" * 5000})
@example(SWEEP | {"name": None})
@given(mutants(SWEEP, [datetime.date(2024, 1, 1), datetime.time(1), "package:", "${", "%"]))
def test_a_sweep_is_refused_or_gives_distinct_cells_that_can_be_stored(sweep):
    Path("sweep.toml").write_text("".join(f"{key} = {toml(value)}\n" for key, value in sweep.items()))
    try:
        cells = read_cells(Path("sweep.toml"), Path("results"))
    except TeacherCacheError as error:
        assert "sweep.toml" in str(error)
        assert sweep != SWEEP
        return
    assert len({cell.name for cell in cells}) == len(cells) >= (5 if sweep == SWEEP else 1)
    for cell in cells:
        assert fits_as_name(cell.name)
        assert cell.train.name == cell.name
        assert cell.corpus
        assert TrainConfig(**json.loads(cell.train.model_dump_json(exclude_unset=True))) == cell.train
