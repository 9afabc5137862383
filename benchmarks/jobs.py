"""Two jobs that people run, beside TRL and DistillKit: a chat model, and a small student on documents.

Every side gets the same sample of rows, the same precision, and about the same tokens in a step and in a pass.
"""

import json
import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from clock import Clock
from inputs import VOCAB, random_model, random_texts, word_tokenizer
from matplotlib.figure import Figure
from processes import Side, Timing, apart, ratio, take_turns
from steps import OURS, TICKS, matmuls, ours
from transformers import GPT2Config, LlamaConfig

from teachercache import CacheConfig, TeacherCache, build_cache
from teachercache.cache.plan import plan_build
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.model.loading import load_config, load_model, load_tokenizer
from teachercache.model.model_files import save_model
from teachercache.runtime.devices import choose_device, has_fast_bf16, token_budget
from teachercache.runtime.files import staged
from teachercache.runtime.terminal import print_table, say

TURNS = 4
REPEATS = 2
# Until its heap has grown to the largest step, a CPU waits for fresh pages. A GPU's turn has many steps.
WARM_UP = 1 if torch.cuda.is_available() else TURNS
STUDENTS = 5
SCALE = 16 if torch.cuda.is_available() else 1  # of a step's rows
SAMPLED = f"{OURS}, sampled softmax"
BUILD = "the build"
MATMULS = "matmuls"
TRL = "TRL, distilling"
KEEP_BLOCKS = ["MALLOC_TRIM_THRESHOLD_=2147483647", "MALLOC_MMAP_MAX_=0"]  # what the other sides set for themselves
TINY = GPT2Config(n_embd=128, n_layer=2, n_head=4)


@dataclass(frozen=True)
class Job:
    corpus: list[str]
    student: str
    config: CacheConfig
    rows: int  # in a step
    cache: Path

    @classmethod
    def chat(cls, corpus: list[str], work: Path) -> "Job":
        teacher = "HuggingFaceTB/SmolLM2-360M-Instruct"
        student = "HuggingFaceTB/SmolLM2-135M"
        if not corpus:  # random weights of their shapes, and about the lengths of LLaMA-Factory's samples
            shapes = {"chat-teacher": (960, 2560, 32, 15, 5), "chat-student": (576, 1536, 30, 9, 3)}
            teacher, student = (
                random_model(work / name, _llama(*shape), word_tokenizer(49152)) for name, shape in shapes.items()
            )
            texts = random_texts(
                np.random.default_rng(0).lognormal(np.log([45, 170]), 0.9, (2000, 2)).clip(4, 510).flat
            )
            rows = ({"prompt": a, "completion": b} for a, b in zip(texts[::2], texts[1::2], strict=True))
            (work / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        precision = "bf16" if has_fast_bf16(choose_device("auto")) else "fp32"
        options = {"teacher": teacher, "max_length": 1024, "long_rows": "cut", "precision": precision}
        return cls._built(corpus or [str(work / "chats.jsonl")], student, options, 6, work / "chat")

    @classmethod
    def small(cls, corpus: list[str], work: Path) -> "Job":
        teacher = "openai-community/gpt2-medium"
        if not corpus:
            teacher = random_model(
                work / "medium", GPT2Config(n_embd=1024, n_layer=24, n_head=16), word_tokenizer(VOCAB)
            )
            (work / "documents.txt").write_text("\n".join(random_texts(np.full(2000, 510))))
        student = random_model(work / "tiny", TINY, load_tokenizer(teacher))
        precision = "bf16" if has_fast_bf16(choose_device("auto")) else "fp32"
        if precision == "bf16":  # as weights, since a live teacher runs in its checkpoint's precision
            if not (work / "medium-bf16").exists():
                save_model(load_model(teacher).bfloat16(), load_tokenizer(teacher), work / "medium-bf16")
            teacher = str(work / "medium-bf16")
        options = {"teacher": teacher, "max_length": 256, "long_rows": "split", "precision": precision}
        return cls._built(corpus or [str(work / "documents.txt")], student, options, 10, work / "documents", share=0.4)

    @classmethod
    def _built(
        cls, corpus: list[str], student: str, options: dict[str, Any], rows: int, cache: Path, share: float = 1.0
    ) -> "Job":
        """`share` is the number of the corpus's rows in one of the cache's."""
        config = CacheConfig(attention=False, hidden_bits=0, limit=round(share * rows * SCALE * TURNS), **options)
        build_cache(corpus, cache, config)
        return cls(corpus, student, config, rows * SCALE, cache)


def chat(corpus: list[str], work: Path, distillkit: Path | None, plot: Path | None) -> None:
    job = apart(Job.chat, corpus, work)
    sides = _sides(job, with_sft=True)
    micro_batches, passes = _passes(job)
    if distillkit and distillkit.exists():
        script = Path(__file__).with_name("distillkit_side.py")
        arguments = distillkit, script, job.student, micro_batches, job.config.precision, passes
        sides["DistillKit, from its cache"] = ["env", *KEEP_BLOCKS, *map(str, arguments)]
    else:
        say("DistillKit is left out. Install it in an environment of its own, and give its python with --distillkit.")
    dtype = torch.bfloat16 if job.config.precision == "bf16" else torch.float32
    sides |= {BUILD: partial(_building, job), MATMULS: partial(matmuls, dtype=dtype)}
    pairs = _against_ours(job, sides)
    build = pairs.pop(BUILD)
    peak = pairs.pop(MATMULS)
    _report(pairs, plot)
    if TRL in pairs:
        theirs = STUDENTS * pairs[TRL][1].rate / pairs[TRL][0].rate
        own = STUDENTS + build[1].rate / build[0].rate
        print(f"The build costs {own - STUDENTS:.2f} epochs. {STUDENTS} students are {theirs / own:.2f} times as fast.")
    training = 3 * peak[1].rate * _flops_a_token(job.student, job.cache)
    building = build[0].rate * _flops_a_token(job.config.teacher, job.cache)
    for name, useful in [("Training", training), ("The build", building)]:
        print(f"{name}: {useful / 1e9:,.0f} useful GFLOPS, or {useful / peak[0].rate:.0%} of what matmuls reached.")


def small(corpus: list[str], work: Path) -> None:
    job = apart(Job.small, corpus, work)
    _report(_against_ours(job, _sides(job, with_sft=False)), None)


def _sides(job: Job, with_sft: bool) -> dict[str, Side]:
    sides: dict[str, Side] = {SAMPLED: partial(_ours, job, sampled_softmax=2048)}
    sides[f"{OURS}, live teacher"] = partial(_ours, job, live=True)
    if not find_spec("trl"):
        say("TRL is not installed, so its sides are left out. Install the `bench` extra.")
        return sides
    micro_batches, passes = _passes(job)
    bf16 = job.config.precision == "bf16"
    sides[TRL] = partial(peers.trl, job.config.teacher, job.student, micro_batches, bf16, passes)
    sides["TRL, with its chunked loss"] = partial(sides[TRL], chunked=True)
    return sides | (
        {"TRL, fine-tuning with no teacher": partial(peers.sft, job.student, job.cache, bf16, passes)}
        if with_sft
        else {}
    )


def _passes(job: Job) -> tuple[Path, int]:
    """The peers' micro-batches, and how many of them make a step as large as ours."""
    cache = TeacherCache.open(job.cache)
    tokens = token_budget(choose_device("auto"))
    step = job.rows * cache.manifest.tokens / len(cache)
    return peers.sorted_micro_batches(job.cache, tokens), max(round(step / tokens), 1)


def _ours(job: Job, clock: Clock, live: bool = False, **options: Any) -> None:
    text = job.config.model_dump(include={"teacher", "max_length", "long_rows"})
    cached = {"from_cache": job.cache, "tail": "sampled"}
    data = {"corpus": job.corpus, "sentences": job.config.limit, **text} if live else cached
    ours(
        clock, student=job.student, pretrained=True, batch_size=job.rows, dropout=0, precision="auto", **data, **options
    )


def _building(job: Job, clock: Clock) -> None:
    keep_large_blocks()  # as `tc cache build` does
    plan = plan_build(job.corpus, job.config)
    for start in (turn % TURNS * job.rows for turn in range(10**9)):
        with staged(job.cache.with_name("part")) as draft:
            plan.teacher_pass.write_part(draft, plan.manifest, 0, plan.corpus, range(start, start + job.rows))
        clock.tick(plan.corpus.lengths[start : start + job.rows].sum())


def _against_ours(job: Job, sides: dict[str, Side]) -> dict[str, tuple[Timing, Timing]]:
    """Each side's timing, and ours from the same minutes. As many run together as fit in memory."""
    light = [name for name in sides if name in (BUILD, MATMULS)]
    pairs = {}
    heavy = [name for name in sides if name not in light]
    for group in (heavy[i : i + 2] + (light if i == 0 else []) for i in range(0, len(heavy), 2)):
        together = {OURS: partial(_ours, job)} | {name: sides[name] for name in group}
        timed = take_turns(together, TURNS, TICKS, warm_up=WARM_UP)
        pairs |= {name: (timed[name], timed[OURS]) for name in group}
    return pairs


def _report(pairs: dict[str, tuple[Timing, Timing]], plot: Path | None) -> None:
    own = pairs[SAMPLED][1]
    rows = []
    for name, (theirs, mine) in {OURS: (own, own), **pairs}.items():
        rows.append((name, theirs.rate, theirs.peak / 1e9, ratio(mine, theirs, REPEATS)))
    print_table(["side", "tokens a second", "peak GB", "ours is this many times as fast"], rows)
    if plot:
        shown = {OURS: (own, own)} | {name: pair for name, pair in pairs.items() if not name.startswith(OURS)}
        _draw({name: (mine.rate / theirs.rate, theirs.peak / 1e9) for name, (theirs, mine) in shown.items()}, plot)
    sys.stdout.flush()


def _flops_a_token(model: str, rows: Path) -> float:
    """The matmul FLOPs of a forward pass, without masked attention or logits with no target."""
    config = load_config(model)
    cache = TeacherCache.open(rows)
    lengths = torch.cat([batch.lengths for batch in cache.loader()])
    width = config.hidden_size
    shared = config.num_key_value_heads / config.num_attention_heads
    layer = (
        (2 + 2 * shared) * width + 3 * config.intermediate_size + float((lengths * (lengths + 1)).sum() / lengths.sum())
    )
    head = config.vocab_size * cache.manifest.rows.targets / cache.manifest.tokens
    return 2 * width * (config.num_hidden_layers * layer + head)


def _llama(width: int, neurons: int, layers: int, heads: int, key_heads: int) -> LlamaConfig:
    shape = {"hidden_size": width, "intermediate_size": neurons, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **shape)


def _draw(sides: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure((9, 0.9 + 0.4 * len(sides)), dpi=120, layout="constrained")
    names = sorted(sides, key=sides.__getitem__)
    colours = ["#1f6fb2" if name == OURS else "#a9b1ba" for name in names]
    panels = [("Time for an epoch", "%.1f×"), ("Peak memory in GB", "%.1f")]
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])):
        bars = axes.barh(names, [sides[name][column] for name in names], color=colours)
        axes.bar_label(bars, fmt=panels[column][1], padding=3)
        axes.set_title(panels[column][0], loc="left", fontsize=11)
        axes.margins(x=0.12)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path)
