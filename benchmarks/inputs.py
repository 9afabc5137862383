"""What the benchmarks run on: a teacher, a corpus and their caches. Without a corpus, all of it is made up offline."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from teachercache import CacheConfig, TeacherCache, build_cache
from teachercache.batches.ragged import runs_within
from teachercache.cache.plan import part_size
from teachercache.cache.store.manifest import MANIFEST, write_manifest
from teachercache.cache.store.parts import PartWriter, part_name
from teachercache.model.loading import fresh_model, load_tokenizer, save_model
from teachercache.model.model_options import DEFAULT_TEACHER

BATCH_SIZE, BATCHES = 32, 21  # one to warm up
VOCAB = 50257


@dataclass(frozen=True)
class Inputs:
    corpus: list[str]
    teacher: str
    work: Path

    @classmethod
    def made_up(cls, work: Path) -> "Inputs":
        """Random weights, and random words in sentences about as long as BabyLM's: median 7, mean 13."""
        words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w50256", eos_token="w50256")
        random = np.random.default_rng(0)
        lengths = random.lognormal(np.log(7), 1.15, 120_000).round().clip(1, 127).astype(int)
        lines = (" ".join(f"w{i}" for i in random.integers(VOCAB - 1, size=n)) + "\n" for n in lengths)
        (work / "corpus.txt").write_text("".join(lines))
        return cls([str(work / "corpus.txt")], _random_model(work / "teacher", GPT2Config(), tokenizer), work)

    @classmethod
    def of(cls, corpus: list[str], work: Path) -> "Inputs":
        return cls(corpus, DEFAULT_TEACHER, work) if corpus else cls.made_up(work)

    def small_teacher(self) -> str:
        """Two layers of two heads, with random weights."""
        config = GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.2)
        return _random_model(self.work / "small-teacher", config, load_tokenizer(self.teacher))

    def cache(self, name: str, **options: object) -> Path:
        config = CacheConfig(**{"teacher": self.teacher, "limit": BATCH_SIZE * BATCHES} | options)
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
    manifest.sentences, manifest.tokens = sentences, int(lengths.sum())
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


def _random_model(folder: Path, config: GPT2Config, tokenizer: PreTrainedTokenizerBase) -> str:
    torch.manual_seed(0)
    save_model(fresh_model(config), tokenizer, folder)
    return str(folder)
