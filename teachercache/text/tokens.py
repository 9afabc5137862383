"""From text to token ids, and from long sequences to windows."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from teachercache.errors import TeacherCacheError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CUT_MARGIN = 256  # tokens before a cut in the text that it might change


class Piece(NamedTuple):
    """The tokens of one sequence, and which of them are predicted."""

    ids: list[int]
    targets: list[range]  # places in `ids`, in order. Place 0 has nothing before it, so is never a target

    @property
    def target_count(self) -> int:
        return sum(map(len, self.targets))

    def part(self, start: int, stop: int) -> Piece:
        """The same with only the targets from place `start` to `stop`, and no token after the last of them."""
        spans = [span for each in self.targets if (span := range(max(each.start, start), min(each.stop, stop)))]
        return Piece(self.ids[: spans[-1].stop] if spans else [], spans)


class Encoded(NamedTuple):
    """The sequences that one row of a corpus gives."""

    pieces: list[Piece]
    cut: bool = False
    lost: int = 0  # targets that the cut dropped; an estimate where they were not all tokenised


def start_token(tokenizer: PreTrainedTokenizerBase) -> int:
    """The BOS token. If the tokenizer has none, its EOS token is used."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise TeacherCacheError("The tokenizer has neither a BOS nor an EOS token to start a row with. Pass --no-bos.")


def token_ids(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """The ids of the texts alone, with nothing added."""
    if not texts:
        return []
    return tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def leading_ids(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], tokens: int | None
) -> list[tuple[list[int], int]]:
    """The ids of each text, or of enough of it to give so many `tokens`; and an estimate of how many it has in all.

    A book on one line would cost gigabytes for ids that are cut.
    """
    enough = (tokens or 0) + CUT_MARGIN
    sizes = [16 * enough if tokens else len(text) for text in texts]
    rows = token_ids(tokenizer, [text[:size] for text, size in zip(texts, sizes, strict=True)])
    result = []
    for text, size, ids in zip(texts, sizes, rows, strict=True):
        while size < len(text) and len(ids) < enough:
            [ids] = token_ids(tokenizer, [text[: (size := 4 * size)]])
        result.append((ids, len(ids) * len(text) // size if size < len(text) else len(ids)))
    return result


def windows(piece: Piece, max_length: int, overlap: int, start: int | None) -> Iterator[Piece]:
    """Split a sequence so that each of its targets is a target exactly once.

    Each window repeats the `start` token, if the sequence has it, and then `overlap` tokens of context.
    """
    lead = piece.ids[:1] if piece.ids[:1] == [start] else []
    context = overlap if lead else max(overlap, 1)
    spans = deque(span for span in piece.targets if span)
    after_prompt = {span.start for span in spans}  # these get half a window of their prompt
    while spans:
        seen = max(context, (max_length - 1) // 2) if spans[0].start in after_prompt else context
        first = len(lead) if spans[0].start < max_length else spans[0].start - seen
        stop, shift, targets = first + max_length - len(lead), first - len(lead), []
        while spans and spans[0].start < stop:
            span = spans.popleft()
            targets.append(range(span.start - shift, min(span.stop, stop) - shift))
            if span.stop > stop:
                spans.appendleft(range(stop, span.stop))
        yield Piece(lead + piece.ids[first : targets[-1].stop + shift], targets)
