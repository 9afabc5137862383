"""Broad text that a teacher writes itself, where a corpus is absent or too small: conversations, prose and code."""

import json
import time
from itertools import count, islice
from pathlib import Path

import numpy as np

from teachercache.generation.batching import Draft
from teachercache.generation.decoder import SLOTS, Decoder
from teachercache.generation.generate_options import GenerateConfig
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import load_to_generate
from teachercache.model.text_settings import layout_of
from teachercache.model.weights.placement import Placement
from teachercache.runtime.files import write_whole
from teachercache.runtime.terminal import say
from teachercache.text.chat.messages import Conversation
from teachercache.text.tokens import start_token, token_ids
from teachercache.train.distilling.distil_options import DistilConfig

TOKENS = 128  # in each piece
TOPICS = (  # noqa: SIM905 (a list would take a line for each)
    "volcanoes, the Roman Empire, jazz, vaccines, inflation, chess, bread, the Moon, football, contract law, whales, "
    "electric cars, Shakespeare, sleep, prime numbers, Japan, elections, photography, the human heart, databases, "
    "gardening, the Second World War, climate change, a job interview, Buddhism, bridges, a lost dog, quantum physics, "
    "insurance, the Amazon river, video games, a wedding, antibiotics, railways, poetry, marketing, fractions, Egypt, "
    "email, a haunted house, tennis, genetics, taxes, coffee, cinema, earthquakes, sorting, schools, dates and times"
).split(", ")
QUESTIONS = [
    "Tell me about {}.",
    "Give me five tips or facts on {}.",
    "Write a short story about {}.",
    "Write a Python function that has to do with {}.",
    "What do people often get wrong about {}, and why?",
    "Make up a maths problem about {}, and solve it step by step.",
]
OPENINGS = [
    "{}\n\nFrom an encyclopedia. In",
    "{}: history\n\nThe",
    "News: {}\n\n",
    "A blog about {}\n\nI",
    "Chapter 3. {}\n\n",
    "# A module for {}\nimport",
]


def write_own_text(source: ModelSource, config: DistilConfig, seconds: float, have: float, out: Path) -> None:
    """Write rows for about this long, but none if the corpus `have`s more tokens than that would add."""
    layout = layout_of(source, config)
    tokenizer = layout.tokenizer
    model = load_to_generate(source, Placement(config.device, config.max_memory))
    sampling = GenerateConfig(temperature=1, top_p=0.95, max_memory=config.max_memory)
    decoder = Decoder(model, sampling, [], consume=True)
    forms = [*OPENINGS, *(QUESTIONS if tokenizer.chat_template else ())]
    random = np.random.default_rng(0)
    keys = count()

    def draft(key: int, room: int) -> Draft:
        form = forms[key % len(forms)]
        text = form.format(random.choice(TOPICS))
        prompt = [start_token(tokenizer), *token_ids(tokenizer, [text])[0]]
        if form in QUESTIONS:
            prompt = layout.prompt_ids(Conversation.asking(text))
        return Draft(key, prompt, min(room, (layout.context or 2**31) - len(prompt)), layout.stop_ids, False)

    started = time.monotonic()
    trial = list(decoder.finish([draft(key, 8) for key in islice(keys, SLOTS // 4)]))
    speed = sum(len(each.prompt) / 2 + len(each.tokens) for each in trial) / (time.monotonic() - started)
    rows: list[str] = []
    if have <= speed * seconds:
        say("The teacher writes text of its own, since there is too little for the time.")
        cost = SLOTS * TOKENS / speed  # of a batch
        while not rows or time.monotonic() - started + cost / 2 < seconds:
            cost = -time.monotonic()
            for each in decoder.finish([draft(key, TOKENS) for key in islice(keys, SLOTS)]):
                rows.append(json.dumps({"input_ids": each.prompt + each.tokens}) + "\n")
            cost += time.monotonic()
    write_whole(out, "".join(rows).encode())
