"""What the benchmarks run on: a teacher, a corpus and their caches. Without a corpus, all of it is made up offline."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from teachercache import CacheConfig, TeacherCache, build_cache
from teachercache.batches.ragged import runs_within
from teachercache.cache.plan import part_size
from teachercache.cache.store.manifest import MANIFEST, write_manifest
from teachercache.cache.store.parts import PartWriter, part_name
from teachercache.model.loading import fresh_model, load_tokenizer
from teachercache.model.model_files import save_model
from teachercache.model.model_options import DEFAULT_TEACHER

BATCH_SIZE = 32
BATCHES = 21  # one to warm up
VOCAB = 50257
PAPER_CUT = {"max_length": 128, "long_rows": "cut"}


@dataclass(frozen=True)
class Inputs:
    corpus: list[str]
    teacher: str
    work: Path

    @classmethod
    def made_up(cls, work: Path) -> "Inputs":
        """Random weights, and random words in sentences about as long as BabyLM's: median 7, mean 13."""
        lengths = np.random.default_rng(0).lognormal(np.log(7), 1.15, 120_000).round().clip(1, 127)
        (work / "corpus.txt").write_text("".join(line + "\n" for line in random_texts(lengths)))
        return cls(
            [str(work / "corpus.txt")], random_model(work / "teacher", GPT2Config(), word_tokenizer(VOCAB)), work
        )

    @classmethod
    def of(cls, corpus: list[str], work: Path) -> "Inputs":
        return cls(corpus, DEFAULT_TEACHER, work) if corpus else cls.made_up(work)

    def small_teacher(self) -> str:
        """Two layers of two heads, with random weights."""
        config = GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.2)
        return random_model(self.work / "small-teacher", config, load_tokenizer(self.teacher))

    def cache(self, name: str, **options: object) -> Path:
        usual = {"teacher": self.teacher, "limit": BATCH_SIZE * BATCHES, "attention": True, **PAPER_CUT}
        config = CacheConfig(**usual | options)
        if not (self.work / name).exists():
            build_cache(self.corpus, self.work / name, config)
        return self.work / name


def enlarge(source: Path, out: Path, sentences: int) -> Path:
    """Make a cache of any size without running the teacher, by repeating a small one's records via the real writer."""
    if (out / MANIFEST).exists():
        return out
    cache = TeacherCache.open(source)
    arrays = [name for name in cache.manifest.arrays if name not in ("records", "input_ids")]
    records = [cache.read(i, i + 1, arrays)[0] for i in range(len(cache))]
    lengths = np.resize([record.length for record in records], sentences)
    manifest = copy.deepcopy(cache.manifest)
    manifest.sentences = sentences
    manifest.tokens = int(lengths.sum())
    manifest.part_size = part_size(sentences, manifest.block_size)
    for number in range(manifest.parts):
        numbers = manifest.records_of(number)
        part = PartWriter(out / part_name(number), manifest, number, lengths[numbers])
        for run in runs_within(lengths[numbers], 2**14):
            group = [records[i % len(records)] for i in numbers[run]]
            part.append(group, {name: np.concatenate([each.arrays[name] for each in group]) for name in arrays})
        part.finish()
    for file in manifest.files:
        (out / file).parent.mkdir(exist_ok=True)
        (out / file).write_bytes((source / file).read_bytes())
    write_manifest(out / MANIFEST, manifest)
    return out


def random_model(folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> str:
    if not folder.exists():
        torch.manual_seed(0)
        save_model(fresh_model(config), tokenizer, folder)
    return str(folder)


def word_tokenizer(size: int) -> PreTrainedTokenizerBase:
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token=f"w{size - 1}", eos_token=f"w{size - 1}")


def random_texts(lengths: np.ndarray) -> list[str]:
    random = np.random.default_rng(0)
    return [" ".join(f"w{i}" for i in random.integers(49_000, size=int(n))) for n in lengths]
