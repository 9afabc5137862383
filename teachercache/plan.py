"""What a build will store, worked out before any of it is, and the teacher pass that makes one part of it."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from teachercache import __version__
from teachercache.batch import Sentence, collate, runs_within
from teachercache.config import CacheConfig
from teachercache.corpus import Corpus
from teachercache.errors import TeacherCacheError
from teachercache.hardware import choose_device, token_budget
from teachercache.identity import config_fingerprint, tokenizer_fingerprint, weights_fingerprint
from teachercache.launch import launched
from teachercache.models import check_fit, load_config, load_model, load_tokenizer
from teachercache.options import differences
from teachercache.sampling import Sampler
from teachercache.store.arrays import Encoding
from teachercache.store.manifest import (
    NOT_STORED,
    ArrayName,
    Fingerprints,
    Manifest,
    PartManifest,
    TeacherSummary,
    array_encodings,
)
from teachercache.store.parts import PartWriter
from teachercache.teacher import Teacher
from teachercache.terminal import say
from teachercache.transfers import fetch

MIN_PART_BLOCKS = 8
MOST_PARTS_BUILT = 256  # of at most 16 files each
COMPRESSORS = min(os.cpu_count() or 1, 8)  # threads; a GPU makes attention maps faster than one core compresses them

Sources = str | Path | Sequence[str | Path]


class Plan:
    def __init__(self, corpus: Sources, config: CacheConfig) -> None:
        device = choose_device(config.device)
        self.teacher_config = load_config(config.teacher, config.revision)
        self.tokenizer = load_tokenizer(config.teacher, config.revision)
        layers = _attention_layers(config, self.teacher_config.get_text_config().num_hidden_layers)
        _check_top_k(config.top_k, self.teacher_config.get_text_config().vocab_size)  # before the slow work
        locations = [corpus] if isinstance(corpus, str | Path) else corpus
        self.corpus = Corpus(locations, self.tokenizer, config, config.limit, config.seed)
        if launched().rank == 0:
            say(self.corpus.describe())
        check_fit(self.teacher_config, "teacher", self.corpus.longest, self.corpus.largest_id)

        model = load_model(config.teacher, config.revision, config.allow_pickle)
        fingerprints = Fingerprints(
            teacher_weights=weights_fingerprint(model),
            teacher_config=config_fingerprint(config.teacher, config.revision),
            tokenizer=tokenizer_fingerprint(self.tokenizer),
            tokens=self.corpus.fingerprint,
        )
        self.teacher = Teacher(model, device, config.precision, layers)
        vocab_size = self.teacher.shape.vocab_size
        _check_top_k(config.top_k, vocab_size)
        samples = min(config.samples, vocab_size - config.top_k)
        self._sampler = Sampler(self.teacher.head, config.top_k, samples, config.seed)
        resolved = {"samples": samples, "precision": self.teacher.precision, "layers": ",".join(map(str, layers))}
        self.manifest = Manifest(
            written_by=f"teachercache {__version__}",
            options=config.model_dump(exclude=NOT_STORED) | resolved,
            teacher=TeacherSummary(
                name=config.teacher,
                revision=getattr(self.teacher_config, "_commit_hash", None) or config.revision,
                vocab_size=vocab_size,
                layers=self.teacher.shape.layers,
                attention_layers=layers,
                logit_scale=self.teacher.head.scale,
                logit_softcap=self.teacher.head.softcap,
            ),
            fingerprints=fingerprints,
            sources=self.corpus.sources,
            rows=self.corpus.counts,
            sentences=len(self.corpus),
            tokens=int(self.corpus.lengths.sum()),
            longest=self.corpus.longest,
            block_size=self.corpus.block_size,
            part_size=part_size(len(self.corpus), self.corpus.block_size),
            arrays=self._encodings(config.top_k + samples, config.exact),
        )

    def differences_from(self, old: Manifest) -> list[str]:
        new = self.manifest
        found = differences(old.options, new.options)
        if len(old.sources) != len(new.sources):
            found.append(f"the corpus had {len(old.sources)} files and now has {len(new.sources)}")
        else:
            found += [
                f"the corpus has changed: {now.name} ({now.rows:,} rows) is not {then.name} as it was ({then.rows:,})"
                for then, now in zip(old.sources, new.sources, strict=True)
                if then.hash != now.hash
            ]
        for field, what in [("teacher_weights", "weights"), ("teacher_config", "config"), ("tokenizer", "tokenizer")]:
            if getattr(old.fingerprints, field) != getattr(new.fingerprints, field):
                found.append(f"the teacher {new.teacher.name} differs in its {what} from {old.teacher.name} as it was")
        if not found and old.fingerprints.tokens != new.fingerprints.tokens:
            found.append("the tokenizer or its chat template now turns the corpus into other tokens")
        return found

    def write_part(
        self, path: Path, number: int, records: range, advance: Callable[[int], None] = lambda _: None
    ) -> PartManifest:
        """One batch is compressed and written while the teacher works on the next."""
        lengths = self.corpus.lengths[records.start : records.stop]
        with ThreadPoolExecutor(COMPRESSORS) as compressors, ThreadPoolExecutor(1) as writer:
            part = writer.submit(PartWriter, path, self.manifest, number, lengths, compressors.map)
            writing: Future[Any] = part
            for run in runs_within(lengths, token_budget(self.teacher.device)):
                sentences = self.corpus.read(records.start + run.start, records.start + run.stop)
                targets = fetch(self._targets(sentences))
                writing.result()
                writing = writer.submit(_append, part.result(), sentences, targets)
                advance(int(lengths[run].sum()))
            writing.result()
            return part.result().finish()

    def _targets(self, sentences: list[Sentence]) -> dict[str, Tensor]:
        """Cut to what is stored while they are still on the device."""
        batch = self.teacher.annotate(collate(sentences))
        assert batch.hidden is not None
        slots = self._sampler(batch.hidden[0], batch)
        targets = {"slot_ids": slots.ids.int(), "slot_logprobs": slots.logprobs.half(), "tail": slots.tail}
        sound = ~slots.logprobs.isnan().any()
        if "hidden" in self.manifest.arrays:
            targets["hidden"] = batch.hidden[0].half()
            sound &= targets["hidden"].isfinite().all()
        if batch.attention is not None:
            targets["attention"] = batch.attention.half()
        return targets | {"sound": sound}

    def _encodings(self, slots: int, exact: bool) -> dict[ArrayName, Encoding]:
        shape = self.teacher.shape
        maps = self.teacher.annotate(collate([Sentence(0, 0, 0, {"input_ids": np.arange(3)})])).attention
        return array_encodings(
            shape.vocab_size,
            slots,
            self.teacher.head.weight.shape[1] if exact else None,
            shape.attention_layers,
            None if maps is None else maps.shape[2],
        )


def part_size(sentences: int, block_size: int) -> int:
    return block_size * max(MIN_PART_BLOCKS, -(-sentences // (block_size * MOST_PARTS_BUILT)))


def _append(part: PartWriter, sentences: list[Sentence], fetched: Callable[[], dict[str, Tensor]]) -> None:
    targets = fetched()
    if not targets.pop("sound"):
        raise TeacherCacheError(
            f"The teacher's output is NaN or overflows near row {sentences[0].source_row} of the corpus. "
            "Check its weights, or build into a new folder with --precision fp32 and without --exact."
        )
    part.append(sentences, {name: tensor.numpy() for name, tensor in targets.items()})


def _check_top_k(top_k: int, vocab_size: int) -> None:
    if top_k > vocab_size:
        raise TeacherCacheError(f"--top-k {top_k} is more than the teacher's {vocab_size:,} tokens. Lower it.")


def _attention_layers(config: CacheConfig, depth: int) -> tuple[int, ...]:
    if config.layers is None:
        return tuple(range(depth if config.attention else 0))
    if not config.attention:
        raise TeacherCacheError("--layers chooses attention maps, and --no-attention keeps none. Give only one.")
    names = [name.strip() for name in config.layers.split(",")]
    if not all(name.isdecimal() and int(name) < depth for name in names):
        raise TeacherCacheError(f"--layers {config.layers}: list layers from 0 to {depth - 1}, as in 0,{depth - 1}.")
    return tuple(sorted(set(map(int, names))))
