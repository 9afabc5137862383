"""What it costs to hold a quarter of a teacher's weights in memory, and to quantise them to 8 or 4 bits."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from clock import peak_bytes
from inputs import PAPER_CUT
from processes import apart
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

from teachercache import CacheConfig, TeacherCache, build_cache
from teachercache.cache.build import build_shard, plan_for
from teachercache.cache.store.destination import Destination
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.model.loading import fresh_model, load_config, load_tokenizer
from teachercache.model.model_files import save_model
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.runtime.terminal import print_table

RANDOM = LlamaConfig(
    vocab_size=50257, hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
)
RANDOM.tie_word_embeddings = True
QUANTISED = {
    "8 bits (LLM.int8)": {"load_in_8bit": True},
    "4 bits (NF4)": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}


def save_random(folder: Path) -> None:
    save_model(fresh_model(RANDOM), load_tokenizer(DEFAULT_TEACHER), folder)


def timed_build(corpus: list[str], out: Path, config: CacheConfig) -> tuple[float, float, int]:
    """The CPU seconds of loading and of writing, and the peak memory."""
    started = time.process_time()
    destination = Destination(out)
    plan = plan_for(destination, corpus, config)
    loaded = time.process_time()
    build_shard(destination, plan)
    return loaded - started, time.process_time() - loaded, peak_bytes()


def streaming(corpus: list[str], config: CacheConfig, work: Path) -> list[list[str]]:
    with torch.device("meta"):
        size = 4 * fresh_model(load_config(config.teacher)).num_parameters()
    sides = {"whole": config, "quarter": config.model_copy(update={"max_memory": str(size // 4)})}
    with ThreadPoolExecutor() as threads:  # at once, so that both meet the same load
        whole, quarter = threads.map(lambda name: apart(timed_build, corpus, work / name, sides[name]), sides)
    caches = [TeacherCache.open(work / name) for name in sides]
    gap = max(float((a.probs() - b.probs()).abs().max()) for a, b in zip(*caches, strict=True))
    return [
        ["Tokens", f"{caches[0].manifest.tokens:,}"],
        ["Weights in fp32", f"{size / 1e6:,.0f} MB"],
        ["Peak memory, whole and with a quarter", f"{whole[2] / 1e6:,.0f} MB, {quarter[2] / 1e6:,.0f} MB"],
        ["Saved, of the weights", f"{(whole[2] - quarter[2]) / size:.0%}"],
        ["Speed of the passes", f"{whole[1] / quarter[1]:.0%}"],
        ["Speed with loading", f"{sum(whole[:2]) / sum(quarter[:2]):.0%}"],
        ["Largest difference in a probability", f"{gap:.1e}"],
    ]


def quantising(corpus: list[str], config: CacheConfig, work: Path) -> list[list[str]]:
    cache = build_cache(corpus, work / "exact", config.model_copy(update={"exact": True}))
    rows = [["Tokens", f"{cache.manifest.tokens:,}"]]
    models = {"Unquantised": config.teacher}
    for number, (name, settings) in enumerate(QUANTISED.items()):
        models[name] = folder = str(work / str(number))
        quantised = BitsAndBytesConfig(**settings)
        AutoModelForCausalLM.from_pretrained(config.teacher, quantization_config=quantised).save_pretrained(folder)
        cache.tokenizer.save_pretrained(folder)
    for name, model in models.items():
        found = evaluate(model, EvalConfig(from_cache=work / "exact", device="cpu"), work / "results").agreement
        rows.append([name, "KL {kl:.5f}, top-1 {top1_agreement:.1%}, perplexity {perplexity:.2f}".format(**found)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["streaming", "quantising"])
    parser.add_argument("teacher", help="a model, or `random` for a Llama of 454M random parameters")
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--rows", type=int, default=40)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        teacher = arguments.teacher
        if teacher == "random":
            teacher = work / "teacher"
            apart(save_random, teacher)
        kept = {"attention": False, "hidden_bits": 0, **PAPER_CUT}
        config = CacheConfig(teacher=teacher, limit=arguments.rows, precision="fp32", device="cpu", **kept)
        measure = streaming if arguments.measure == "streaming" else quantising
        print_table([arguments.teacher, ""], measure(arguments.corpus, config, work))


if __name__ == "__main__":
    main()
