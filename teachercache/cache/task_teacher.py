"""The teacher of a task. It is given the student's bare rows, and its targets are those after the prompt."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.batch import NO_TARGET, Batch, TeacherShape, collate
from teachercache.batches.ragged import TokenSequence
from teachercache.errors import TeacherCacheError
from teachercache.model.constraints import Constraint, token_bytes
from teachercache.model.loading import check_fit
from teachercache.model.prefixes import SAMPLE_ROWS, Prefix, common_length
from teachercache.model.teacher import LocalTeacher
from teachercache.text.chat.messages import Conversation
from teachercache.text.sequences import Sequences
from teachercache.text.task import Task
from teachercache.text.text_layout import TextLayout

Predict = Callable[[list[TokenSequence]], Iterable[Tensor]]  # the (n, V) logits of each row's answer


class TaskTeacher:
    """Where a row's answer is not the teacher's own, as with a label, it `corrects` the target to that answer."""

    head = None
    prefix: Prefix | None = None
    replayable = False
    device = torch.device("cpu")
    precision = "auto"
    weights_dtype = torch.float32
    budget = 1024

    def __init__(
        self, predict: Predict, task: Task, layout: TextLayout, shape: TeacherShape, source: str, corrects: bool = True
    ) -> None:
        self.shape = shape
        self.fingerprint = f"{source}+{task.fingerprint}"
        self._predict = predict
        self._constraint = Constraint.of(task, layout)
        self._corrects = corrects

    def find_prefix(self, sample: Batch) -> None:
        """The prompt is no part of these rows."""

    def targets(self, batch: Batch) -> Batch:
        lengths = batch.lengths.tolist()
        rows = []
        for ids, labels in zip(batch.input_ids[0].split(lengths), batch.labels[0].split(lengths), strict=True):
            start = int((labels == NO_TARGET).sum())
            rows.append(TokenSequence(0, 0, start, {"input_ids": np.append(ids.numpy(), int(labels[-1]))}))
        tops = []
        for row, logits in zip(rows, self._predict(rows), strict=True):
            answer = _answer(row)
            if self._constraint:
                self._constraint.apply(logits, [answer[:place] for place in range(len(answer))])
            best, tokens = logits.max(-1)
            for place in (i for i, token in enumerate(answer) if best[i] == -math.inf or token != tokens[i]):
                if self._corrects or best[place] == -math.inf:
                    logits[place] = -math.inf
                    logits[place, answer[place]] = 0
            tops.append(logits.log_softmax(-1).topk(self.shape.top_k))
        wanted = batch.labels != NO_TARGET
        logprobs = torch.zeros(*wanted.shape, self.shape.top_k)
        logprobs[wanted] = torch.cat([top.values for top in tops]).cpu()
        ids = torch.zeros(logprobs.shape, dtype=torch.int64)
        ids[wanted] = torch.cat([top.indices for top in tops]).cpu()
        return batch.with_top_k(self.shape, ids, logprobs, (1 - logprobs.exp().sum(-1)).clamp_min(1e-9).log())


def prompted(teacher: LocalTeacher, task: Task, own: TextLayout, corpus: Sequences) -> Predict:
    """Predictions from running the teacher, with the task's prompt in place of the start of each row of `corpus`."""
    bare = _opening(corpus.layout, Task())
    whole = _opening(own, task)
    check_fit(teacher.source.config, "teacher", corpus.longest + len(whole) - len(bare), 0, "Shorten the prompt.")

    def with_prompt(row: TokenSequence) -> TokenSequence:
        ids = row.arrays["input_ids"].astype(np.int64)
        shared = common_length(bare, ids)  # an input's first token may have swallowed the last of the opening
        longer = np.concatenate([whole[: len(whole) - len(bare) + shared], ids[shared:]]).astype(np.int64)
        return TokenSequence(0, 0, row.target_start + len(longer) - len(ids), {"input_ids": longer})

    def predict(rows: list[TokenSequence]) -> Iterator[Tensor]:
        # Without a prefix, each row runs its whole prompt.
        for batch in collate(list(map(with_prompt, rows))).split(teacher.budget * (32 if teacher.prefix else 1)):
            hidden = teacher.targets(batch).hidden
            assert hidden is not None
            lengths = batch.lengths.tolist()
            for states, labels in zip(hidden[0].split(lengths), batch.labels[0].split(lengths), strict=True):
                yield teacher.head.logits(states[int((labels == NO_TARGET).sum()) :])

    teacher.find_prefix(collate(list(map(with_prompt, corpus.read(0, SAMPLE_ROWS)))))
    return predict


def recorded(steps: Sequence[Sequence[Mapping[str, float]]], corpus: Sequences, vocab_size: int) -> Predict:
    """Predictions from the log-probabilities that came with each source row's answer, under any tokenizer.

    They count where the teacher wrote the same token as the student has. Elsewhere no token has any.
    """
    spellings = [each.decode("latin-1") for each in token_bytes(corpus.layout.tokenizer)]
    ids = {spelling: token for token, spelling in enumerate(spellings)} | {"": corpus.layout.answer_ids("a")[-1]}
    known = {tuple(row.arrays["input_ids"].tolist()): steps[row.source_row] for row in corpus.read(0, len(corpus))}

    def predict(rows: list[TokenSequence]) -> Iterator[Tensor]:
        for row in rows:
            theirs = known.get(tuple(row.arrays["input_ids"].tolist()), ())
            ours = [spellings[token] for token in _answer(row)]
            logits = torch.full((len(ours), vocab_size), -math.inf)
            chosen = [next(iter(step), "") for step in theirs]
            for first, their_first, size in SequenceMatcher(None, ours, chosen, False).get_matching_blocks():
                for place, step in enumerate(theirs[their_first : their_first + size], first):
                    for spelling in step.keys() & ids.keys():
                        logits[place, ids[spelling]] = step[spelling]
            yield logits

    return predict


def check_rows(corpus: Sequences, task: Task) -> None:
    """Refuse a corpus that is not of single inputs with valid answers."""
    if corpus.has_mask or corpus.counts.conversations != len(corpus):
        raise TeacherCacheError(
            "With a task, each row must be one input and its answer, within --max-length. Make them with: "
            "tc generate INPUTS --system FILE --model TEACHER --out answers.jsonl"
        )
    for record in range(len(corpus)):
        [row] = corpus.read(record, record + 1)
        answer = corpus.layout.tokenizer.decode(_answer(row), skip_special_tokens=True).strip()
        if not task.is_valid(answer):
            raise TeacherCacheError(
                f"Row {row.source_row + 1:,} of the corpus has the answer {answer!r:.80}, which --choices or --schema "
                "does not allow. Fix or remove it."
            )


def _answer(row: TokenSequence) -> list[int]:
    return row.arrays["input_ids"][row.target_start + 1 :].tolist()


def _opening(layout: TextLayout, task: Task) -> list[int]:
    """The tokens that stand before any input."""
    first, second = (layout.prompt_ids(task.prompted(Conversation.asking(text))) for text in ("A", "7"))
    return first[: common_length(first, second)]
