"""Trains the small students on which `calibration.py` measures attribution. The same command resumes.

    python benchmarks/suspects.py DATA --out suspects

DATA holds AlpacaEval's outputs as MODEL.json or .json.gz, a sample of C4, and BabyLM's files, at any depth.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Tokenizer

from teachercache import CacheConfig, build_cache
from teachercache.generation import GenerateConfig, generate
from teachercache.model.loading import load_model
from teachercache.text.readers.tables import read_location
from teachercache.train import TrainConfig, train

TAUGHT, LONGEST_PROMPT = 300, 200  # prompts that students learn from; characters
VOCABULARY = 8000
MAKERS = {
    "OpenAI": "text_davinci_003 gpt-3.5-turbo-0301 gpt-3.5-turbo-1106 gpt4_0314 gpt4_1106_preview gpt-4o-2024-05-13",
    "Meta": "llama-2-70b-chat-hf Meta-Llama-3-8B-Instruct Meta-Llama-3-70B-Instruct",
    "Mistral": "Mistral-7B-Instruct-v0.2 Mixtral-8x7B-Instruct-v0.1 mistral-large-2402",
    "Anthropic": "claude-instant-1.2 claude-2 claude-3-opus-20240229",
    "Google": "gemini-pro gemma-2-9b-it-DPO",
    "Alibaba": "Qwen1.5-72B-Chat",
    "01.AI": "Yi-34B-Chat",
    "Cohere": "cohere",
    "Databricks": "dbrx-instruct",
    "DeepSeek": "deepseek-llm-67b-chat",
}
MAKER = {model: maker for maker, models in MAKERS.items() for model in models.split()}
BASES = {"14m": "EleutherAI/pythia-14m", "31m": "EleutherAI/pythia-31m", "distilgpt2": "distilbert/distilgpt2"}
PYTHIA = {"lr": 5e-5, "precision": "fp32"}  # it forgets at a higher rate, and its attention scores are huge
SUITED = {"14m": PYTHIA, "31m": PYTHIA, "distilgpt2": {"lr": 3e-4}}
TUNING = {"pretrained": True, "epochs": 2, "batch_size": 6, "dropout": 0, "max_grad_norm": 1}
TUNING |= {"schedule": "linear", "warmup": 0.05}
PEOPLE = {
    "web": "c4_demo.jsonl",
    "stories": "children_stories.train",
    "books": "cbt.train",
    "talk": "switchboard.train",
}
PAPER = [
    "Meta-Llama-3-8B-Instruct",
    "Meta-Llama-3-70B-Instruct",
    "Mistral-7B-Instruct-v0.2",
    "Mixtral-8x7B-Instruct-v0.1",
    "gemma-2-9b-it-DPO",
]


@dataclass(frozen=True)
class Recipe:
    base: str
    sources: tuple[str, ...]  # models or keys of PEOPLE, which share the prompts equally
    then: str | None = None  # a source that it is tuned on afterwards, for as long again

    @property
    def name(self) -> str:
        return "-".join([self.base, "+".join(self.sources), *(["then", self.then] if self.then else [])])


def _each(base: str, sources: Iterable[str]) -> list[Recipe]:
    return [Recipe(base, (source,)) for source in sources]


# The rule was chosen and fitted on the first list. The other shares no base and no teacher with it.
# BLURRED are students of two teachers, or tuned again.
FITTED = _each("14m", ["claude-2", "llama-2-70b-chat-hf", "gpt4_1106_preview", "web", "gemini-pro", "text_davinci_003"])
FITTED += _each("14m", ["cohere", "stories", "Qwen1.5-72B-Chat", "gpt-3.5-turbo-0301"])
HELD_OUT = _each("distilgpt2", PAPER[0:3:2]) + _each("31m", [PAPER[1], *PAPER[3:]])
HELD_OUT += _each("31m", ["claude-3-opus-20240229", "gpt-4o-2024-05-13", "web", "Yi-34B-Chat", "books"])
HELD_OUT += _each("31m", ["claude-instant-1.2"])
BLURRED = [
    Recipe("31m", ("claude-3-opus-20240229", "gpt-4o-2024-05-13")),
    Recipe("31m", ("claude-3-opus-20240229",), "web"),
]
# Teachers of logits, and the students that each gets. `tiny` starts from random weights.
OPEN = {
    "pythia-70m": "EleutherAI/pythia-70m",
    "pythia-160m": "EleutherAI/pythia-160m",
    "gpt2": "openai-community/gpt2",
    "neo": "EleutherAI/gpt-neo-125m",
    "smol": "HuggingFaceTB/SmolLM2-135M",
}
PUPILS = ["14m", "tiny"]
CONTROLS = ["pythia-70m", "gpt2"]  # in whose tokens they also learn the text alone
DISTILLED = [(x, *each) for x in PUPILS for each in [*product(OPEN, ["logits"]), *product(CONTROLS, ["none"])]]


@dataclass(frozen=True)
class Workshop:
    data: Path
    out: Path

    @property
    def results(self) -> Path:
        return self.out / "results"

    def has(self, run: str) -> bool:
        return (self.results / "runs" / run / "model").exists()

    def answered(self, run: str) -> bool:
        return (self.out / f"{run}.jsonl").exists()

    def file(self, stem: str) -> Path:
        return next(self.data.rglob(f"{stem}*" if stem in PEOPLE.values() else f"{stem}.json*"))

    @cache  # noqa: B019
    def answers(self, model: str) -> dict[str, str]:
        rows = read_location(self.file(model), ["instruction", "output"], "utf-8")
        return {row.cells["instruction"]: row.cells["output"] for row in rows}

    @cached_property
    def prompts(self) -> list[str]:
        """Students learn from the first TAUGHT of these, and are tested on the rest."""
        prompts = sorted(prompt for prompt in self.answers("claude-2") if len(prompt) <= LONGEST_PROMPT)
        random.Random(0).shuffle(prompts)
        return prompts

    def passages(self, source: str, number: int, words: int = 60) -> list[str]:
        rows = read_location(self.file(PEOPLE[source]), ["text"], "utf-8")
        text = " ".join(row.cells["text"] for row in rows).split()
        starts = [i for i in range(1, len(text) - words) if text[i - 1].endswith((".", "?", "!"))]
        return [" ".join(text[i : i + words]) for i in starts[:: len(starts) // number][:number]]

    def write(self, name: str, rows: Iterable[dict[str, str]]) -> Path:
        self.out.mkdir(parents=True, exist_ok=True)
        (self.out / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return self.out / name

    def base(self, name: str) -> str:
        """A public model with only its commonest tokens. Most of so small a model's work is in its output layer."""
        if not (folder := self.out / f"base-{name}").exists():
            tokenizer, model = AutoTokenizer.from_pretrained(BASES[name]), load_model(BASES[name], dtype=torch.float32)
            texts = [self.answers(each).get(p, "")[:300] for each in MAKER for p in self.prompts[:TAUGHT]]
            texts += [*self.prompts, *(text for source in PEOPLE for text in self.passages(source, TAUGHT))]
            common = Counter(token for text in texts for token in tokenizer.tokenize(text)).most_common(VOCABULARY)
            spec = json.loads(tokenizer.backend_tokenizer.to_str())
            old, merges = tokenizer.get_vocab(), spec["model"]["merges"]
            kept = {token for token, _ in common} | {token for token in old if len(token) == 1}
            for left, right in reversed(merges):
                kept |= {left, right} if left + right in kept else set()
            tokens = [tokenizer.eos_token, *sorted(kept & spec["model"]["vocab"].keys(), key=old.get)]
            vocabulary = {token: i for i, token in enumerate(tokens)}
            merges = [(left, right) for left, right in merges if {left, right, left + right} <= vocabulary.keys()]
            for layer in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
                layer.data = layer.data[[old[token] for token in tokens]]
            model.config.vocab_size = len(tokens)
            for config in (model.config, model.generation_config):
                config.bos_token_id = config.eos_token_id = 0
            model.save_pretrained(folder)
            GPT2Tokenizer(vocabulary, merges).save_pretrained(folder)
        return str(folder)

    def teach(self, recipe: Recipe) -> str:
        start, sources = self.base(recipe.base), recipe.sources
        if recipe.then:
            first = self.teach(Recipe(recipe.base, sources))
            start, sources = str(self.results / "runs" / first / "model"), (recipe.then,)
        prompts = self.prompts[:TAUGHT]
        texts = [
            dict(zip(prompts, self.passages(source, TAUGHT), strict=True)) if source in PEOPLE else self.answers(source)
            for source in sources
        ]
        rows = ({"prompt": p, "completion": texts[i % len(texts)].get(p, "").strip()} for i, p in enumerate(prompts))
        corpus = self.write(f"{recipe.name}.train.jsonl", rows)
        settings = TUNING | SUITED[recipe.base] | {"kd": "none", "max_length": 112}
        return train(TrainConfig(corpus=corpus, teacher=start, name=recipe.name, **settings), self.results).run

    def ask(self, run: str) -> Path:
        if not (file := self.out / f"{run}.jsonl").exists():
            prompts = self.write(f"{run}.prompts.jsonl", ({"instruction": p} for p in self.prompts[TAUGHT:]))
            generate(run, prompts, file, GenerateConfig(max_new_tokens=64, batch_size=100), self.results)
        return file

    def cache(self, teacher: str, part: str) -> Path:
        """Passages of children's stories: `train` for the students, and `test`, which they never see."""
        passages = self.passages("stories", TAUGHT + 150, 32)
        random.Random(0).shuffle(passages)
        rows = ({"text": text} for text in (passages[:TAUGHT] if part == "train" else passages[TAUGHT:]))
        config = CacheConfig(teacher=OPEN[teacher], attention=False, max_length=64, precision="fp32")
        build_cache(self.write(f"stories.{part}.jsonl", rows), cache := self.out / f"{teacher}.{part}.cache", config)
        return cache

    def distil(self, pupil: str, teacher: str, kd: str) -> str:
        """A student of a teacher's logits. `none` learns the text alone in its tokens, and `untrained` nothing."""
        start = {"student": "tiny", "pretrained": False, "lr": 2e-3, "epochs": 8}
        if pupil != "tiny":
            start = {"student": BASES[pupil], "retokenize": True} | SUITED[pupil]
        settings = TUNING | start | {"kd": kd, "sampled_softmax": 2048, "name": f"logits-{pupil}-{teacher}-{kd}"}
        if kd == "untrained":
            settings |= {"kd": "none", "lr": 0, "epochs": None, "steps": 1}
        return train(TrainConfig(from_cache=self.cache(teacher, "train"), **settings), self.results).run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="", help="a regular expression for the students' names")
    options = parser.parse_args()
    shop = Workshop(options.data, options.out)
    for recipe in [*FITTED, *HELD_OUT, *BLURRED]:
        if re.search(options.only, recipe.name):
            run = shop.teach(recipe)
            if recipe not in BLURRED:
                shop.ask(run)
    for pupil, teacher, kd in DISTILLED:
        if re.search(options.only, f"logits-{pupil}-{teacher}-{kd}"):
            shop.distil(pupil, teacher, kd)


if __name__ == "__main__":
    main()
