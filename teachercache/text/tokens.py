"""From text to token ids, and from long sequences to windows."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from teachercache.errors import TeacherCacheError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PIECE = 2**16  # characters that are tokenised at once. A tokenizer needs about 150 bytes for each
_MARGIN = 1024  # characters beside a cut in a text whose tokens it might change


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
    return [ids for ids, _ in leading_ids(tokenizer, texts, None)]


def leading_ids(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], limit: int | None
) -> list[tuple[list[int], int]]:
    """The ids of each text, or of enough of it to pass a `limit`; and an estimate of how many it has in all."""
    size = min(16 * limit + 4 * _MARGIN, _PIECE) if limit else _PIECE
    found = [_in_pieces(tokenizer, text, size, limit) if len(text) > size else None for text in texts]
    if whole := [i for i, each in enumerate(found) if each is None]:  # together, which uses the tokenizer's threads
        rows = tokenizer(
            [texts[i] for i in whole], add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        for i, ids in zip(whole, rows["input_ids"], strict=True):
            found[i] = (ids, len(ids))
    return [each for each in found if each]


def _in_pieces(
    tokenizer: PreTrainedTokenizerBase, text: str, size: int, limit: int | None
) -> tuple[list[int], int] | None:
    """Tokenise overlapping pieces, and keep the middle of each. None where two of them disagree at their seam."""
    if not tokenizer.is_fast:  # it gives no offsets
        return None
    ids: list[int] = []
    start = 0  # of the piece, which is also the start of a token
    done = 0  # characters whose ids are kept
    expected: list[int] = []  # the id that follows those
    while not limit or len(ids) <= limit:
        piece = tokenizer(
            [text[start : start + size]], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        own = piece["input_ids"][0]
        places = [start + place for place, _ in piece["offset_mapping"][0]]
        first = bisect_left(places, done)
        if expected and (places[first : first + 1] != [done] or own[first : first + 1] != expected):
            return None
        if start + size >= len(text):
            ids += own[first:]
            return ids, len(ids)
        last = bisect_left(places, start + size - _MARGIN)
        if last == len(own):
            return None
        ids += own[first:last]
        done = places[last]
        expected = [own[last]]
        start = places[bisect_left(places, done - _MARGIN)]
    return ids, len(ids) * len(text) // done


def windows(piece: Piece, max_length: int, overlap: int, start: int | None, prompt: int = 0) -> Iterator[Piece]:
    """Split a sequence so that each of its targets is a target exactly once.

    Each window repeats the `start` token, if the sequence has it, and then `overlap` tokens of context. Where the
    first tokens are a `prompt`, it repeats that too, or both its ends: either may hold the question.
    """
    ids = piece.ids
    head = int(ids[:1] == [start])
    context = max(overlap, 1 - head)
    tail = prompt
    if prompt > 1:
        context = max(context, max_length // 8)  # or a student would learn to start its answers in the middle
        quarter = (max_length - context) // 4
        head = max(head, min(prompt, quarter))
        tail = max(head, prompt - quarter)
    spans = deque(span for span in piece.targets if span)
    answers = {span.start for span in spans}
    while spans:
        target = spans[0].start
        if target < max_length:
            first = 0
            opening = []
        elif target in answers:  # all the room that the answer leaves, and at least half, goes to what is before it
            first = target - max(context, max_length - head - min(len(spans[0]), max_length // 2))
            opening = ids[:head]
        else:
            first = target - context
            opening = ids[:head] + ids[tail : min(prompt, first)]
        shift = first - len(opening)
        stop = shift + max_length
        targets = []
        while spans and spans[0].start < stop:
            span = spans.popleft()
            targets.append(range(span.start - shift, min(span.stop, stop) - shift))
            if span.stop > stop:
                spans.appendleft(range(stop, span.stop))
        yield Piece(opening + ids[first : targets[-1].stop + shift], targets)
