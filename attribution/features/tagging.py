"""Part-of-speech tags and their 4-gram templates. Tags are stored in the results, so each text is tagged once."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from teachercache.attribution.features.answers import Answers
from teachercache.errors import TeacherCacheError
from teachercache.results.run_folder import RunFolder
from teachercache.results.views import sql
from teachercache.runtime.hashes import digest, file_digest, fingerprint
from teachercache.runtime.terminal import progress

TEMPLATE_LENGTH = 4
BLOCK = 1000  # texts in a file of the results, which is the most that a kill loses
_UNUSED = ["parser", "senter", "ner", "lemmatizer", "attribute_ruler"]
_LONG_RUN = re.compile(r"(?<!\S)(\S{200})\S+")  # spaCy's tokenizer is quadratic in a run of punctuation
_STORED = "SELECT text_hash, words, tags, starts FROM tags WHERE tagger = ? AND text_hash IN (SELECT unnest(?))"


class Tagged(NamedTuple):
    words: list[str]  # each with the space after it
    tags: list[str]  # spaCy's fine tags
    starts: list[int]  # of the sentences

    def runs(self) -> Iterator[tuple[str, int, range]]:
        """Each template, which is four tags in a row within a sentence, with its place and its sentence's."""
        for start, stop in pairwise([*self.starts, len(self.tags)]):
            for first in range(start, stop - TEMPLATE_LENGTH + 1):
                yield " ".join(self.tags[first : first + TEMPLATE_LENGTH]), first, range(start, stop)

    def templates(self) -> list[str]:
        return [template for template, _, _ in self.runs()]


Tags = Mapping[Answers, Sequence[Tagged]]


class Tagger:
    def __init__(self, name: str) -> None:
        import spacy  # which takes seconds, and only templates need

        try:
            self._nlp = spacy.load(str(Path(name).expanduser()), exclude=_UNUSED)
        except (OSError, ValueError):
            raise TeacherCacheError(
                f"The spaCy tagger {name} is not installed, or is damaged. Run `{sys.executable} -m spacy download "
                f"{name if name.isidentifier() else 'en_core_web_sm'}`, or give its folder with --tagger."
            ) from None
        if not self._nlp.has_pipe("sentencizer"):
            self._nlp.add_pipe("sentencizer")
        self.language = self._nlp.lang
        self.identity = "{lang}_{name}-{version}".format_map(self._nlp.meta)
        if self._nlp.meta["version"] == "0.0.0":  # spaCy's default, which all the pipelines that a user trains share
            files = sorted(filter(Path.is_file, Path(str(self._nlp.path)).rglob("*")))
            self.identity += f"+{fingerprint([file_digest(file) for file in files])}"

    def tag(self, files: Sequence[Answers], results: str | Path) -> Tags:
        texts = {text_hash(text): text for answers in files for text in answers.texts}
        folder = RunFolder(results, "@tags")
        with folder.locked(wait=True):
            rows = sql(_STORED, results, [self.identity, list(texts)]).to_pylist()
            known = {row.pop("text_hash"): Tagged(**row) for row in rows}
            new = [key for key in texts if key not in known]
            with progress("Tagging", len(texts), "answers", len(known)) as advance:
                for block in (new[start : start + BLOCK] for start in range(0, len(new), BLOCK)):
                    documents = self._nlp.pipe((_LONG_RUN.sub(r"\1", texts[key]) for key in block), batch_size=8)
                    known.update(zip(block, map(_tagged, documents), strict=True))
                    rows = [{"tagger": self.identity, "text_hash": key, **known[key]._asdict()} for key in block]
                    folder.write("tags", fingerprint([self.identity, block]), rows)
                    advance(len(block))
        return {answers: [known[text_hash(text)] for text in answers.texts] for answers in files}


def text_hash(text: str) -> str:
    return digest(text.encode())


def _tagged(document: Any) -> Tagged:
    """Convert a spaCy document to `Tagged`. A line break also ends a sentence, as in a list."""
    tagged = Tagged([], [], [])
    starts = True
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
    if not any(tagged.tags):
        raise TeacherCacheError("The pipeline gives no tags. Choose a --tagger such as en_core_web_sm.")
    return tagged
