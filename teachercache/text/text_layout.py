"""The one way that text becomes tokens and targets, for building, training, scoring and generation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

from teachercache.errors import TeacherCacheError
from teachercache.text.chat.messages import Conversation, MalformedError, Message
from teachercache.text.chat.template import ChatTemplate
from teachercache.text.forms import Content, TokenIds
from teachercache.text.text_options import LONG_ROWS, TextOptions
from teachercache.text.tokens import Encoded, Piece, leading_ids, start_token, token_ids, windows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHARACTERS = 4  # in a token, roughly
_ANCHOR = "\ue000"  # a character that no token joins to its neighbour


@dataclass(frozen=True)
class TextLayout:
    tokenizer: PreTrainedTokenizerBase
    options: TextOptions
    model_stops: tuple[int, ...] = ()  # from the model's config and its generation config
    context: int | None = None  # the most positions that the model takes

    def changed(self, **options: Any) -> TextLayout:
        return replace(self, options=self.options.model_copy(update=options))

    def resolved(self) -> TextLayout:
        """The same with --max-length settled."""
        options = self.options
        length = options.max_length if options.given("max_length") else min(self.context or LONG_ROWS, LONG_ROWS)
        if options.overlap and (options.long_rows != "split" or options.overlap > length - 2):
            raise TeacherCacheError(
                f"--overlap {options.overlap} needs --long-rows split, and may be up to {length - 2}."
            )
        return self.changed(max_length=length)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, [*self.model_stops, self.tokenizer.eos_token_id], self.options.separator)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token on which generation ends."""
        own = self.tokenizer.convert_tokens_to_ids(self.template.stops)
        return [x for x in dict.fromkeys([*self.model_stops, self.tokenizer.eos_token_id, *own]) if x is not None]

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The tokens that stand before an answer to this conversation."""
        return self._chat_ids(self.template.prompt(conversation), None)[0]

    def encode(self, contents: Sequence[Content]) -> list[Encoded | MalformedError]:
        """Lay each row out. Plain texts are tokenised together, which uses the tokenizer's threads."""
        texts = iter(leading_ids(self.tokenizer, [each for each in contents if isinstance(each, str)], self._limit))
        encoded: list[Encoded | MalformedError] = []
        for content in contents:
            if isinstance(content, str):
                encoded.append(self._plain(*next(texts)))
            else:
                try:
                    encoded.append(
                        self._given_ids(content) if isinstance(content, TokenIds) else self._conversation(content)
                    )
                except MalformedError as error:
                    encoded.append(error)
        return encoded

    @cached_property
    def _limit(self) -> int | None:
        """How many tokens of a text are needed, or None for all."""
        return self.options.max_length if self.options.long_rows == "cut" else None

    @cached_property
    def _start(self) -> list[int]:
        return [start_token(self.tokenizer)] if self.options.bos else []

    @cached_property
    def _size(self) -> int:
        return len(self.tokenizer)

    def _plain(self, ids: list[int], total: int) -> Encoded:
        if ids[:1] != self._start:
            ids, total = self._start + ids, total + len(self._start)
        return self._fit(Piece(ids, [range(1, len(ids))]), total - len(ids))

    def _given_ids(self, row: TokenIds) -> Encoded:
        if (largest := max(row.ids)) >= self._size:
            raise MalformedError(f"it has the id {largest:,}, and the tokenizer has {self._size:,} tokens")
        wanted = row.targets if self.options.targets != "all" else [True] * len(row.ids)
        runs = (list(places) for on, places in groupby(range(1, len(row.ids)), wanted.__getitem__) if on)
        spans = [range(places[0], places[-1] + 1) for places in runs]
        return self._fit(Piece(row.ids, spans[-1:] if self.options.targets == "last" else spans).part(1, len(row.ids)))

    def _fit(self, piece: Piece, unread: int = 0) -> Encoded:
        """Cut or split a sequence to --max-length. `unread` more targets of it were never tokenised."""
        options = self.options
        if len(piece.ids) <= options.max_length:
            return Encoded([piece])
        if options.long_rows == "split":
            return Encoded(list(windows(piece, options.max_length, options.overlap, next(iter(self._start), None))))
        kept = piece.part(1, options.max_length)
        return Encoded([kept], True, piece.target_count - kept.target_count + unread)

    def _conversation(self, conversation: Conversation) -> Encoded:
        """One sequence for as many turns as a server would see as one growing text, and a new one for each other."""
        options, messages = self.options, conversation.messages
        turns = [i for i, message in enumerate(messages) if i and message.is_target]
        turns = turns[-1:] if options.targets == "last" else turns
        pieces: list[Piece] = []
        opening: tuple[Message, ...] = ()  # with `first`, what is left of a history that was split between turns
        first = 0
        for number, turn in enumerate(turns):
            ids, start, total = self._turn(conversation, opening + messages[first:turn], turn)
            if total > options.max_length and options.long_rows == "cut":
                later = sum(len(messages[i].content + messages[i].reasoning) for i in turns[number + 1 :]) // CHARACTERS
                if pieces:
                    return Encoded(pieces, True, total - start + later)
                kept = self._joined([], ids, start).part(1, options.max_length)
                return Encoded([kept], True, total - max(start, options.max_length) + later)
            if total > options.max_length and (shorter := _latest_exchange(messages, turn)) != (opening, first):
                opening, first = shorter
                ids, start, _ = self._turn(conversation, opening + messages[first:turn], turn)
            if pieces and ids[: len(pieces[-1].ids)] == pieces[-1].ids:
                pieces[-1] = self._joined(pieces[-1:], ids, start, extends=True)
            else:
                pieces.append(self._joined(pieces[-1:], ids, start))
        return Encoded([window for piece in pieces for window in self._fit(piece).pieces])

    def _joined(self, before: list[Piece], ids: list[int], start: int, extends: bool = False) -> Piece:
        """A sequence that ends with the answer at `start`. It `extends` the piece before, or comes after it."""
        if self.options.targets == "all":  # what it shares with the piece before has been a target there
            earlier = before[0].ids if before else []
            start = next(
                (i for i, (a, b) in enumerate(zip(ids[:start], [*earlier, None], strict=False)) if a != b), start
            )
        spans = before[0].targets if extends else []
        if spans and spans[-1].stop == start:
            spans, start = spans[:-1], spans[-1].start
        return Piece(ids, [*spans, range(max(start, 1), len(ids))])

    def _turn(self, conversation: Conversation, history: tuple[Message, ...], turn: int) -> tuple[list[int], int, int]:
        """The ids of a prompt and its answer, where the answer starts, and how many ids they have if uncut."""
        before, after = replace(conversation, messages=history), conversation.messages[turn + 1 : turn + 2]
        message, prompt = conversation.messages[turn], self.template.prompt(before)
        following = "tool" if message.calls else "user"
        try:
            answer = self.template.answer(before, prompt, message, following, conversation.finished or bool(after))
        except MalformedError as error:
            raise MalformedError(f"at message {turn + 1}, {error}") from None
        (asked, start), (ids, total) = (self._chat_ids(text, self._limit) for text in (prompt, prompt + answer))
        if len(asked) < start:  # the prompt alone is far over the limit
            return asked, start, start + len(answer) // CHARACTERS
        if ids[:start] != asked:
            # A server tokenises the prompt alone, so no token may span its end. The anchor keeps a tokenizer from
            # putting a space before the answer.
            (anchor, _), (anchored, size) = leading_ids(self.tokenizer, [_ANCHOR, _ANCHOR + answer], self._limit)
            own = (
                anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else token_ids(self.tokenizer, [answer])[0]
            )
            ids, total = asked + own, start + max(size - len(anchor), len(own))
        return ids, start, total

    def _chat_ids(self, text: str, limit: int | None) -> tuple[list[int], int]:
        """Tokenise rendered turns. A chat template writes its own BOS token, if its model has one."""
        [(ids, total)] = leading_ids(self.tokenizer, [text], limit)
        if self.tokenizer.chat_template or ids[:1] == self._start:
            return ids, total
        return self._start + ids, total + len(self._start)


def _latest_exchange(messages: Sequence[Message], turn: int) -> tuple[tuple[Message, ...], int]:
    """The least history that a turn needs: the system prompt, the last question, and the last tool call's results.

    Gives the messages that open it, and the place from which the rest follow.
    """
    system = tuple(messages[:1]) if messages[0].role == "system" else ()
    question = next((i for i in reversed(range(turn)) if messages[i].role == "user"), None)
    if question is None:
        return (), 0
    call = next((i for i in reversed(range(question, turn)) if messages[i].role == "assistant"), None)
    return (system, question) if call is None else ((*system, messages[question]), call)
