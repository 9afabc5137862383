"""Caches whose author has put the hashes right after changing them, and input past the stated limits."""

import csv
import gzip
import io
import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import children
import tiny
from teachercache import TeacherCache, TeacherCacheError
from teachercache.cache.store.arrays import ArrayWriter
from teachercache.runtime import terminal
from teachercache.runtime.hashes import digest
from teachercache.storage.seals import read_sealed_json, sealed_json
from teachercache.text.chat.messages import Conversation, Message
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions


@pytest.fixture
def cache(caches):
    return Path(shutil.copytree(caches["exact"], "cache"))


def claim(path, place, value):
    """Set one value of a manifest, and seal it again."""
    content = within = read_sealed_json(path.read_bytes(), path.name)
    *steps, last = place.split(" ")
    for step in steps:
        within = within[step]
    within[last] = value
    path.write_bytes(sealed_json(content, path.name))


def forge_file(cache, name, **settings):
    (cache / name).write_text(json.dumps(json.loads((cache / name).read_bytes()) | settings))
    claim(cache / "manifest.json", f"files {name}", digest((cache / name).read_bytes()))


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("sentences", 10**15),
        ("block_size", 10**9),
        ("part_size", 3),
        ("longest", 10**12),
        ("teacher vocab_size", 10**12),
        ("teacher layers", 10**9),
        ("teacher attention_layers", [0, 7]),
        ("options top_k", 10**9),
        ("options top_k", "8"),
        ("options allow_pickle", True),
        ("options", {}),
        ("arrays attention row_shape", [2, 10**9]),
        ("arrays hidden row_shape", [10**12]),
        ("arrays slot_ids dtype", "object"),
        ("arrays tail codec", "pickle"),
        ("arrays ../x", {"dtype": "uint16"}),
        ("files ../outside", "0"),
        ("files /etc/hostname", "0"),
        ("files teacher/../../outside", "0"),
    ],
)
def test_a_manifest_that_claims_too_much_is_refused_on_opening(cache, place, value):
    claim(cache / "manifest.json", place, value)
    with pytest.raises(TeacherCacheError, match=r"manifest\.json is invalid"):
        TeacherCache.open(cache)


@pytest.mark.parametrize("field", ["rows", "chunk_rows", "bytes"])
@pytest.mark.parametrize("array", ["records", "attention"])
def test_a_parts_manifest_that_claims_too_much_is_refused(cache, array, field):
    claim(cache / "parts/00000/manifest.json", f"arrays {array} {field}", 10**13)
    with pytest.raises(TeacherCacheError, match="does not agree with the cache's manifest"):
        TeacherCache.open(cache)[0]


@pytest.mark.parametrize(
    ("array", "value"), [("records", 2**40), ("records", -1), ("records", 120), ("input_ids", 999)]
)
def test_offsets_and_ids_that_point_nowhere_are_refused(cache, array, value):
    encoding = TeacherCache.open(cache).manifest.arrays[array]
    part = cache / "parts/00000"
    rows = json.loads((part / "manifest.json").read_bytes())["arrays"][array]["rows"]
    shutil.rmtree(part / array)
    writer = ArrayWriter(part / array, encoding, rows, 1)
    writer.append(np.full((rows, *encoding.row_shape), value))
    claim(part / "manifest.json", f"arrays {array}", writer.finish().model_dump())
    with pytest.raises(TeacherCacheError, match="does not hold what its manifest says"):
        list(TeacherCache.open(cache).loader())


@pytest.mark.parametrize("name", ["teacher/config.json", "parts", "parts/00000/tail", ".locks", ".locks/0"])
def test_a_link_out_of_the_cache_is_neither_read_nor_written(tc, cache, name):
    Path("cache/parts/00000/records/zarr.json").unlink()  # so that a repair has something to write
    Path("outside").mkdir()
    (cache / name).rename("outside/it")
    (cache / name).symlink_to(Path("outside/it").absolute())
    before = tiny.contents(Path("outside"))
    code, _, err = tc("cache", "verify", "cache", "--repair")
    assert code == 1
    assert "leads out of the cache" in err
    assert tiny.contents(Path("outside")) == before


def test_a_pipe_in_place_of_a_file_is_not_waited_for(cache):
    (cache / "head.safetensors").unlink()
    os.mkfifo(cache / "head.safetensors")
    assert TeacherCache.open(cache).verify() == {"cache/head.safetensors": "is missing"}


@pytest.mark.parametrize("key", ["vocab", "vocab_file", "tokenizer_file", "fast_tokenizer_files"])
def test_a_tokenizers_settings_cannot_name_a_file_outside(cache, key):
    Path("tokenizer.1.0.json").write_text(json.dumps({"secret": 0}))
    outside = str(Path("tokenizer.1.0.json").absolute())
    settings = {key: [outside] if key.endswith("s") else outside, "tokenizer_class": "GPT2Tokenizer"}
    forge_file(cache, "teacher/tokenizer_config.json", **settings)
    assert TeacherCache.open(cache).tokenizer.get_vocab().items() >= tiny.tokenizer().get_vocab().items()


def test_a_config_cannot_run_code(tc, cache):
    (cache / "teacher/evil.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    claim(cache / "manifest.json", "files teacher/evil.py", digest((cache / "teacher/evil.py").read_bytes()))
    forge_file(cache, "teacher/config.json", model_type="evil", auto_map={"AutoConfig": "evil.Config"})
    code, _, err = tc("train", "--from-cache", "cache")
    assert code == 1
    assert "Cannot load the model" in err
    assert not Path("ran").exists()


def cap_memory():
    """A gigabyte more than the imports took."""
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + 2**30,) * 2)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux to cap memory")
@pytest.mark.parametrize(
    ("name", "start", "filling", "message"),
    [
        ("line.txt.gz", b"", b"a", "over 16,777,216 characters"),
        ("string.json.gz", b'["', b"a", "over 16,777,216 characters"),
        ("deep.json.gz", b"", b"[", "nested over 200 deep"),
        ("cell.csv.gz", b'text\n"', b"a" * 1023 + b"\n", "field larger than field limit"),
        ("top-k", None, None, "more than the teacher's 400"),
        ("manifest", None, None, "is over 67,108,864 bytes"),
        ("layers", None, None, "up to 1,024 layers"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_past_a_limit_is_refused_under_caps_on_memory_and_time(cache, corpus, teacher, name, start, filling, message):
    build = ["cache", "build", "--out", "out", "--teacher", teacher]
    command = [*build, corpus, "--top-k", 10**12] if name == "top-k" else ["train", "--from-cache", cache]
    if filling:  # 4 GB, once it is unzipped
        Path(name).write_bytes(gzip.compress(start) + gzip.compress(filling * (2**22 // len(filling))) * 1024)
        command = [*build, name]
    elif name == "manifest":
        os.truncate(cache / "manifest.json", 2**33)
    elif name == "layers":
        forge_file(cache, "teacher/config.json", n_layer=10**9)
    code, log = children.run(*command, "--device", "cpu", limits={resource.RLIMIT_CPU: 10}, prepare=cap_memory)
    assert code == 1
    assert message in log
    assert "Traceback" not in log


@given(st.integers(6, 40), st.sampled_from([None, "The dog"]), st.integers(0, 600))
def test_a_long_row_is_tokenised_only_as_far_as_it_is_kept(max_length, prompt, first):
    tokenizer = tiny.tokenizer()
    seen = []
    body = " ".join(tiny.LINES[first:] * 3)
    expected = [0, *tokenizer(f"{prompt}\n{body}" if prompt else body)["input_ids"]][:max_length]

    class Watched(type(tokenizer)):
        def __call__(self, texts, **options):
            seen.extend(map(len, texts))
            return super().__call__(texts, **options)

    tokenizer.__class__ = Watched
    row = Conversation((Message("user", prompt), Message("assistant", body))) if prompt else body
    [found] = TextLayout(tokenizer, TextOptions(max_length=max_length, long_rows="cut")).encode([row])
    assert found.pieces[0].ids == expected
    assert found.cut
    assert max(seen) < 5000 < len(body)


@given(st.lists(st.text(st.sampled_from('=+-@a,"\r\n\t ')), min_size=1, max_size=4))
def test_no_cell_of_a_csv_file_starts_a_formula_or_a_row(cells):
    file = io.StringIO()
    terminal.write_csv(file, cells, [])
    [row] = csv.reader(io.StringIO(file.getvalue(), newline=""))
    assert [cell.removeprefix("'") for cell in row] == cells
    assert not any(cell[:1] in set("=+-@") for cell in row)


def test_a_corpus_and_a_name_stay_text_in_the_terminal(tc, teacher):
    evil = "\x1b]0;x\x07[bold]\u202e'; --"
    text = tiny.write_lines(Path(f"{evil}.txt"), [f"The {evil}"])
    printed = [
        tc("cache", "build", text, "--out", evil, "--teacher", teacher),
        tc("cache", "show", evil, 0),
        tc("train", "--from-cache", evil, "--name", evil),
        tc("runs"),
    ]
    for code, out, err in printed:
        assert code == 0
        assert "[bold]" in out
        assert not set("\x1b\x07\u202e") & set(out + err)
