"""A built cache, for reading. It needs neither the teacher nor a network."""

import operator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from teachercache.batches.batch import NO_TARGET, Batch, TeacherShape, collate
from teachercache.batches.loader import Loader
from teachercache.batches.targets import Bucket, Dense, teacher_target
from teachercache.batches.token_arrays import TOKEN_ARRAYS
from teachercache.cache.store.teacher_files import HEAD_FILE, teacher_files
from teachercache.cache.stored import StoredCache
from teachercache.errors import TeacherCacheError
from teachercache.model.head import Head
from teachercache.model.layouts import square_maps

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Record:
    input_ids: Tensor  # (n + 1,) position i predicts input_ids[i + 1]
    top_ids: Tensor  # (n, k) the teacher's true top k, most likely first; zeros where there is no target
    top_logprobs: Tensor  # (n, k)
    source_row: int  # its row in the corpus, from 0, counting empty rows and running on across files
    target_start: int  # the first position that has a target
    _batch: Batch = field(repr=False)

    @property
    def target_mask(self) -> Tensor:
        """(n,) bools that say which positions have a target."""
        return self._batch.labels[0] != NO_TARGET

    @property
    def attention(self) -> Tensor | None:
        """The cached layers' (layers, heads, n, n) attention maps in fp16, or None if the cache has none."""
        cells = self._batch.attention
        return None if cells is None else square_maps(cells, len(self.top_ids))

    def probs(self) -> Tensor:
        """The teacher's (n, V) probabilities: the whole distribution from an exact cache, else the stored one."""
        assert self._batch.teacher is not None
        width = self._batch.teacher.vocab_size
        target = teacher_target(self._batch, slice(None), width)
        if isinstance(target, Dense):
            return target.logprobs.softmax(-1)
        probs = torch.zeros(len(self.top_ids), width)
        if isinstance(target, Bucket):
            probs += target.logmass.exp()[:, None] / max(width - self.top_ids.shape[1], 1)
            return probs.scatter_(1, target.top.ids, target.top.weights)
        return probs.scatter_add_(1, target.ids, target.weights)


class TeacherCache(StoredCache):
    """A sequence of records. Every chunk is checked against its hash as it is read."""

    @cached_property
    def teacher(self) -> TeacherShape:
        teacher = self.manifest.teacher
        options = self.manifest.options
        return TeacherShape(
            teacher.vocab_size, teacher.layers, teacher.attention_layers, options["top_k"], options["hidden_bits"]
        )

    def __getitem__(self, index: int) -> Record:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"Record {index} is out of range: the cache has records 0 to {len(self) - 1}.")
        index %= len(self)
        arrays = [name for name in (*TOKEN_ARRAYS, "attention") if name in self.manifest.arrays]
        sequences = self.read(index, index + 1, arrays)
        sequence = sequences[0]
        batch = collate(sequences, self.teacher, self.head)
        assert batch.top_ids is not None and batch.top_logprobs is not None
        ids = torch.tensor(sequence.arrays["input_ids"].tolist())
        return Record(ids, batch.top_ids[0], batch.top_logprobs[0], sequence.source_row, sequence.target_start, batch)

    def loader(
        self,
        batch_size: int = 32,
        seed: int = 0,
        *,
        epoch: int = 0,
        start: int = 0,
        sentences: int | None = None,
        logits: bool = True,
        attention: bool | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> Loader:
        """One shuffled epoch over the first `sentences` records, from batch number `start`.

        `logits` and `attention` say which targets to read; by default, all that the cache has. With several `ranks`,
        each gets its share of every batch, which may be empty, and reads only that.
        """
        if sentences is not None and not 0 < sentences <= len(self):
            raise TeacherCacheError(f"--sentences {sentences}: {self.location} has 1 to {len(self):,} to give.")
        if attention and "attention" not in self.manifest.arrays:
            raise TeacherCacheError(
                f"{self.location} has no attention maps. Use --kd logits, or build one with --attention."
            )
        wanted = dict.fromkeys(TOKEN_ARRAYS, logits) | {"attention": attention is not False}
        arrays = [name for name in self.manifest.arrays if wanted.get(name)]
        head = self.head if logits else None
        return Loader(self, sentences or len(self), batch_size, seed, epoch, start, rank, ranks, arrays, head)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        from teachercache.model.loading import load_tokenizer  # transformers takes seconds to import

        with teacher_files(self._folder, self.manifest) as folder:
            return load_tokenizer(folder)

    def teacher_config(self) -> "PreTrainedConfig":
        """The teacher's config: a new copy on each call, to change as you like."""
        from teachercache.model.loading import load_config

        with teacher_files(self._folder, self.manifest) as folder:
            config = load_config(folder)
        config.name_or_path = ""
        return config

    def generation_config(self) -> "GenerationConfig":
        """The teacher's settings for generation, with the tokens on which this cache's answers stop."""
        from teachercache.model.text_settings import load_generation_config

        with teacher_files(self._folder, self.manifest) as folder:
            return load_generation_config(folder)

    @cached_property
    def head(self) -> Head | None:
        manifest = self.manifest
        teacher = manifest.teacher
        if manifest.head_width is None:
            return None
        data = self._folder.checked(HEAD_FILE, manifest.files.get(HEAD_FILE, ""))
        expected = {"weight": (teacher.vocab_size, manifest.head_width), "bias": (teacher.vocab_size,)}
        try:
            tensors = safetensors.torch.load(data)
        except SafetensorError:
            tensors = {}
        if "weight" not in tensors or any(tensor.shape != expected.get(name) for name, tensor in tensors.items()):
            raise self._folder.damaged(HEAD_FILE, "does not hold what its manifest says")
        smooth = "hidden_codes" in manifest.arrays
        head = Head(tensors["weight"], tensors.get("bias"), teacher.logit_scale, teacher.logit_softcap, smooth)
        return head.to(torch.float32)

    def show(self, index: int, top: int = 5) -> dict[str, Any]:
        """What `tc cache show --json` prints: one record in words."""
        if not 0 <= index < len(self):
            raise TeacherCacheError(f"{self.location} has no record {index}. Choose from 0 to {len(self) - 1}.")
        record = self[index]
        decode = self.tokenizer.decode
        ids = record.input_ids.tolist()
        targets = record.target_mask.tolist()
        guesses = zip(record.top_ids[:, :top].tolist(), record.top_logprobs[:, :top].exp().tolist(), strict=True)
        positions = [
            {
                "token": decode([ids[i]]),
                "next": decode([ids[i + 1]]),
                "target": targets[i],
                "predictions": [
                    {"token": decode([token]), "probability": p} for token, p in zip(*guess, strict=True) if targets[i]
                ],
            }
            for i, guess in enumerate(guesses)
        ]
        runs = groupby(zip([False, *targets], ids, strict=True), operator.itemgetter(0))
        spans = [{"target": target, "text": decode([token for _, token in run])} for target, run in runs]
        text = decode(ids, skip_special_tokens=True)
        return {"index": index, "source_row": record.source_row, "text": text, "spans": spans, "positions": positions}
