"""The one way that text becomes tokens and targets, for building, training, scoring and generation."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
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
_CHATML = (  # in its commonest spelling, which Ollama knows
    "{% for message in messages %}{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + "
    "'\n'}}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_Known = dict[str, tuple[list[int], int]]  # what `leading_ids` gave for each stretch of a conversation's text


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

    @property
    def plain_template(self) -> str:
        """A chat template that lays a conversation out as is done for a tokenizer that has none."""
        separator = json.dumps(self.options.separator, ensure_ascii=False)
        turn = f"{{{{ m.content }}}}{{{{ eos_token if m.role == 'assistant' else {separator} }}}}"
        return "{{ bos_token or eos_token }}" * self.options.bos + f"{{% for m in messages %}}{turn}{{% endfor %}}"

    def for_a_task(self) -> TextLayout:
        """The layout of a task's student, whose tokenizer gets a template that adds no system prompt of its own."""
        prompt = self.template.prompt(Conversation.asking("?"))
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = self.plain_template
        elif prompt.endswith("<|im_end|>\n<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\n"):
            self.tokenizer.chat_template = _CHATML
        return self.changed()

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The tokens that stand before an answer to this conversation."""
        [(ids, _)] = self._chat_ids([self.template.prompt(conversation)], {}, None)
        return ids

    def answer_ids(self, answer: str) -> list[int]:
        """The targets of an answer, the last of which ends the turn."""
        [piece] = self._conversation(Conversation((Message("user", "?"), Message("assistant", answer)))).pieces
        return piece.ids[piece.targets[0].start :]

    def encode(self, contents: Sequence[Content]) -> list[Encoded | MalformedError]:
        """Lay each row out. Plain texts are tokenised together, which uses the tokenizer's threads."""
        texts = iter(leading_ids(self.tokenizer, [each for each in contents if isinstance(each, str)], self._limit))
        encoded: list[Encoded | MalformedError] = []
        for content in contents:
            try:
                if isinstance(content, str):
                    ids, total = next(texts)
                    started = self._started(ids)
                    encoded.append(self._fit(Piece(started, [range(1, len(started))]), total - len(ids)))
                elif isinstance(content, TokenIds):
                    encoded.append(self._given_ids(content))
                elif len(content.messages) == 1:  # Axolotl's segments, which take no template
                    piece = self._with_parts(self._start, content.messages[0].parts)
                    encoded.append(self._fit(piece.part(1, len(piece.ids))))
                else:
                    encoded.append(self._conversation(content))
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

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._start else self._start + ids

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
            start = self._start[0] if self._start else None
            return Encoded(list(windows(piece, options.max_length, options.overlap, start, piece.targets[0].start)))
        kept = piece.part(1, options.max_length)
        return Encoded([kept], True, piece.target_count - kept.target_count + unread)

    def _conversation(self, conversation: Conversation) -> Encoded:
        """One sequence for as many turns as a server would see as one growing text, and a new one for each other."""
        options = self.options
        messages = conversation.messages
        turns = [i for i, message in enumerate(messages) if i and message.is_target]
        turns = turns[-1:] if options.targets == "last" else turns
        pieces: list[Piece] = []
        known: _Known = {}
        opening: tuple[Message, ...] = ()  # with `first`, what is left of a history that was split between turns
        first = 0
        for number, turn in enumerate(turns):
            piece, total = self._turn(conversation, opening + messages[first:turn], turn, known)
            if total > options.max_length and options.long_rows == "cut":
                later = sum(len(messages[i].content + messages[i].reasoning) for i in turns[number + 1 :]) // CHARACTERS
                start = piece.targets[0].start
                if pieces:
                    return Encoded(pieces, True, total - start + later)
                kept = self._joined(None, piece).part(1, options.max_length)
                return Encoded([kept], True, total - max(start, options.max_length) + later)
            if total > options.max_length and (shorter := _latest_exchange(messages, turn)) != (opening, first):
                opening, first = shorter
                piece, _ = self._turn(conversation, opening + messages[first:turn], turn, known)
            before = pieces[-1] if pieces else None
            extends = before is not None and piece.ids[: len(before.ids)] == before.ids
            if extends:
                pieces.pop()
            pieces.append(self._joined(before, piece, extends))
        return Encoded([window for piece in pieces for window in self._fit(piece).pieces])

    def _joined(self, before: Piece | None, turn: Piece, extends: bool = False) -> Piece:
        """The sequence that ends with a turn. It `extends` the piece before, or comes after it."""
        spans = turn.targets
        start = spans[0].start
        if self.options.targets == "all":  # what it shares with the piece before has been a target there
            pairs = zip(turn.ids[:start], [*(before.ids if before else []), None], strict=False)
            start = next((i for i, (ours, theirs) in enumerate(pairs) if ours != theirs), start)
            spans = [range(start, len(turn.ids))]
        earlier = before.targets if before and extends else []
        if earlier and earlier[-1].stop == start:
            start = earlier[-1].start
            earlier = earlier[:-1]
        return Piece(turn.ids, [*earlier, range(max(start, 1), spans[0].stop), *spans[1:]])

    def _turn(
        self, conversation: Conversation, history: tuple[Message, ...], turn: int, known: _Known
    ) -> tuple[Piece, int]:
        """A prompt and its answer as one sequence, and how many ids that has if uncut."""
        before = Conversation(history, conversation.tools)
        message = conversation.messages[turn]
        prompt = self.template.prompt(before)
        try:
            answer = self.template.answer(before, prompt, message)
            parts = _located(answer, message.parts)
        except MalformedError as error:
            raise MalformedError(f"at message {turn + 1}, {error}") from None
        (asked, start), (ids, total) = self._chat_ids([prompt, prompt + answer], known, self._limit)
        if len(asked) < start:  # the prompt alone is far over the limit
            return Piece(asked, [range(start, start)]), start + len(answer) // CHARACTERS
        if ids[:start] == asked and not message.parts:
            return Piece(ids, [range(start, len(ids))]), total
        piece = self._with_parts(asked, parts)  # a server tokenises the prompt alone, so no token may span its end
        return piece, len(piece.ids)

    def _with_parts(self, before: list[int], parts: Sequence[tuple[str, bool]]) -> Piece:
        """Go on from some ids with texts that are each a target or not. No token spans two of them."""
        ids = list(before)
        spans = []
        spaces = ""
        for number, (part, learnt) in enumerate(parts, 1):
            text = spaces + (part.rstrip(" ") if number < len(parts) else part)
            spaces = part[len(part.rstrip(" ")) :]  # a tokenizer joins a space to the word after it
            # The anchor keeps a tokenizer from putting a space of its own before the text.
            anchor, anchored = token_ids(self.tokenizer, [_ANCHOR, _ANCHOR + text])
            own = anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else token_ids(self.tokenizer, [text])[0]
            if ids == self._start == own[:1]:  # the text has its own BOS token
                own = own[1:]
            if learnt and own:
                spans.append(range(len(ids), len(ids) + len(own)))
            ids += own
        return Piece(ids, spans or [range(len(ids), len(ids))])

    def _chat_ids(self, texts: Sequence[str], known: _Known, limit: int | None) -> list[tuple[list[int], int]]:
        """Tokenise rendered turns. Each prompt repeats those before it, so only stretches not yet `known` are new."""
        edges = [[0, *(end.start() for end in self._turn_end.finditer(text)), len(text)] for text in texts]
        rows = [[text[a:b] for a, b in pairwise(places)] for text, places in zip(texts, edges, strict=True)]
        new = list({stretch for stretches in rows for stretch in stretches if stretch not in known})
        known.update(zip(new, leading_ids(self.tokenizer, new, limit), strict=True))
        results = []
        for stretches in rows:
            ids: list[int] = []
            total = 0
            for own, size in map(known.__getitem__, stretches):
                ids += own if len(ids) == total else []  # nothing follows a stretch that was cut short
                total += size
            started = ids if self.tokenizer.chat_template else self._started(ids)  # a template writes its own BOS
            results.append((started, total + len(started) - len(ids)))
        return results

    @cached_property
    def _turn_end(self) -> re.Pattern[str]:
        """Matches the stop tokens before which a text can be divided with no change to its ids."""
        safe = []
        for stop in self.template.stops:
            word, line, rest, *whole = token_ids(
                self.tokenizer, ["a", "a \n", f"{stop} b", f"a{stop} b", f"a \n{stop} b"]
            )
            if whole == [word + rest, line + rest]:
                safe.append(re.escape(stop))
        return re.compile("|".join(safe) or r"\A(?!)")


def _located(answer: str, parts: Sequence[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """Divide a rendered answer into what its message's `parts` mask, and the rest."""
    divided = []
    done = 0
    place = max(answer.rfind("".join(text for text, _ in parts).strip()), 0)
    for text, learnt in parts:
        start = answer.find(text.strip(), place)
        if start < 0:
            raise MalformedError(f"the chat template rewrites {text[:40]!r}, so the parts to learn cannot be told")
        place = start + len(text.strip())
        if not learnt:
            divided += [(answer[done:start], bool(answer[done:start].strip())), (answer[start:place], False)]
            done = place
    return [*divided, (answer[done:], True)]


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
