"""Part-of-speech tags and their 4-gram templates. Tags are stored in the results, so each text is tagged once."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from teachercache.attribution.features.answers import Answers
from teachercache.errors import TeacherCacheError, gist
from teachercache.results.run_folder import RunFolder
from teachercache.results.views import sql
from teachercache.runtime.hashes import digest, file_digest, fingerprint
from teachercache.runtime.terminal import progress

TEMPLATE_LENGTH = 4
BLOCK = 1000  # texts in a file of the results, which is the most that a kill loses
_FOLDER = "@tags"
_UNUSED = ["parser", "senter", "ner", "lemmatizer", "attribute_ruler"]
_LONG_RUN = re.compile(r"(?<!\S)(\S{200})\S+")  # spaCy's tokenizer is quadratic in a run of punctuation
_STORED = "SELECT text_hash, words, tags, starts FROM tags WHERE tagger = ? AND text_hash IN (SELECT unnest(?))"


class Tagged(NamedTuple):
    words: list[str]  # each with the space after it
    tags: list[str]  # spaCy's fine tags
    starts: list[int]  # of the sentences

    def sentences(self) -> Iterator[tuple[int, int]]:
        return pairwise([*self.starts, len(self.tags)])

    def templates(self) -> list[str]:
        """Each run of four tags within a sentence."""
        places = (i for start, stop in self.sentences() for i in range(start, stop - TEMPLATE_LENGTH + 1))
        return [" ".join(self.tags[i : i + TEMPLATE_LENGTH]) for i in places]


Tags = Mapping[Answers, Sequence[Tagged]]


class Tagger:
    """Tags answers with spaCy. Importing spaCy takes seconds, so it happens only if a text has no stored tags."""

    def __init__(self, name: str) -> None:
        self._name, self._folder = name, Path(name).expanduser()
        if not self._folder.is_dir() and name.isidentifier() and (spec := find_spec(name)) and spec.origin:
            self._folder = Path(spec.origin).parent
        try:
            meta = json.loads((self._folder / "meta.json").read_bytes())
            self.language, self.identity = meta["lang"], f"{meta['lang']}_{meta['name']}-{meta['version']}"
        except (OSError, ValueError, KeyError):
            raise TeacherCacheError(
                f"The spaCy tagger {name} is not installed. Run `{sys.executable} -m spacy download "
                f"{name if name.isidentifier() else 'en_core_web_sm'}`, or give its folder with --tagger."
            ) from None
        if (inner := self._folder / self.identity).is_dir():  # as in a package
            self._folder = inner
        self._key = self.identity  # of its stored tags
        if meta["version"] == "0.0.0":  # spaCy's default, which all the pipelines that a user trains may share
            files = sorted(filter(Path.is_file, self._folder.rglob("*")))
            self._key += f"+{fingerprint([file_digest(file) for file in files])}"

    def tag(self, files: Sequence[Answers], results: str | Path) -> Tags:
        texts = {text_hash(text): text for answers in files for text in answers.texts}
        folder = RunFolder(results, _FOLDER)
        with folder.locked(wait=True):
            rows = sql(_STORED, results, [self._key, list(texts)]).to_pylist()
            known = {row.pop("text_hash"): Tagged(**row) for row in rows}
            for block in self._tag({key: text for key, text in texts.items() if key not in known}):
                rows = [{"tagger": self._key, "text_hash": key, **each._asdict()} for key, each in block.items()]
                folder.write("tags", fingerprint([self._key, list(block)]), rows)
                known |= block
        return {answers: [known[text_hash(text)] for text in answers.texts] for answers in files}

    def _tag(self, texts: Mapping[str, str]) -> Iterator[dict[str, Tagged]]:
        if not texts:
            return
        import spacy

        try:
            nlp = spacy.load(self._folder, exclude=_UNUSED)
        except (OSError, ValueError) as error:
            raise TeacherCacheError(f"Cannot load the tagger {self._name} ({gist(error)}). Install it again.") from None
        if not nlp.has_pipe("sentencizer"):
            nlp.add_pipe("sentencizer")
        block = {}
        with progress("Tagging", sum(map(len, texts.values())), "characters") as advance:
            documents = nlp.pipe((_LONG_RUN.sub(r"\1", text) for text in texts.values()), batch_size=8)
            for key, document in zip(texts, documents, strict=True):
                block[key] = _tagged(document)
                if not any(block[key].tags):
                    raise TeacherCacheError(f"{self._name} gives no tags. Choose a --tagger such as en_core_web_sm.")
                advance(len(texts[key]))
                if len(block) == BLOCK:
                    yield block
                    block = {}
        if block:
            yield block


def text_hash(text: str) -> str:
    return digest(text.encode())


def count_templates(tagged: Sequence[Tagged]) -> tuple[Counter[str], Counter[str]]:
    """How often each template occurs, and in how many answers."""
    occurrences: Counter[str] = Counter()
    answers: Counter[str] = Counter()
    for each in tagged:
        occurrences.update(templates := each.templates())
        answers.update(set(templates))
    return occurrences, answers


def _tagged(document: Any) -> Tagged:
    """Convert a spaCy document to `Tagged`. A line break also ends a sentence, as in a list."""
    tagged, starts = Tagged([], [], []), True
    for token in document:
        starts = starts or bool(token.is_sent_start)
        if token.is_space:
            starts = starts or "\n" in token.text
            continue
        if starts:
            tagged.starts.append(len(tagged.words))
        tagged.words.append(token.text_with_ws)
        tagged.tags.append(sys.intern(token.tag_))
        starts = False
    return tagged
