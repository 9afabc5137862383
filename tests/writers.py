"""Made-up writers with habits of their own, and a tagger that needs no download."""

import json
import random

import spacy

import tiny

_WORDS = sorted({word for line in tiny.LINES for word in line.lower().split() if word.isalpha()})
_TAGS = ["NN", "VB", "JJ", "RB", "DT", "IN", "NNS", "VBZ"]


@spacy.Language.component("tag_by_spelling")
def _tag_by_spelling(document):
    for token in document:
        token.tag_ = _TAGS[sum(token.lower_.encode()) % len(_TAGS)] if token.is_alpha else "."
    return document


def save_tagger(folder):
    nlp = spacy.blank("en")
    nlp.add_pipe("tag_by_spelling")
    nlp.to_disk(folder)
    return folder


def answers(habits, seed, prompts=range(120)):
    """A writer draws its phrases from the sets that `habits` names, and from one that all share.

    A prompt calls up three phrases of each set, so writers with the same habits echo one another.
    """
    sets = [[random.Random(f"{habit} {i}").sample(_WORDS, 4) for i in range(12)] for habit in [*habits, "all"]]
    rows = []
    for number in prompts:
        draw = random.Random(f"{seed} {number}")
        topic = random.Random(number).sample(_WORDS, 6)
        phrases = [phrase for each in sets for phrase in random.Random(number).sample(each, 3)]
        sentences = [" ".join([*draw.choice(phrases), "and the", *draw.sample(topic, 2)]) for _ in range(5)]
        rows.append({"instruction": f"Question {number}?", "output": ". ".join(sentences) + "."})
    return rows


def save(path, rows):
    return tiny.write_lines(path, map(json.dumps, rows))
