"""On-policy rounds against none in equal time: the KL on each student's own answers, and how often they stop.

    python benchmarks/rounds.py CHATS PROMPTS --work FOLDER

PROMPTS is a table of questions that are not in CHATS. The same command resumes.
"""

import argparse
import json
from pathlib import Path

from teachercache import CacheConfig, build_cache
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.generation import GenerateConfig, generate
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.terminal import print_table
from teachercache.train import DistilConfig, distil

PROMPTS = 48
SAMPLED_TOKENS = 96
GREEDY_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats")
    parser.add_argument("prompts")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    keep_large_blocks()
    work = options.work
    results = work / "results"

    def share_that_stops(model: str | Path, name: str) -> float:
        config = GenerateConfig(limit=PROMPTS, temperature=0, max_new_tokens=GREEDY_TOKENS)
        return (
            generate(model, options.prompts, work / f"{name}.jsonl", config, results).endings.get("stop", 0) / PROMPTS
        )

    def own_kl(model: Path, name: str) -> str:
        config = GenerateConfig(limit=PROMPTS, temperature=1, max_new_tokens=SAMPLED_TOKENS)
        sampled = generate(model, options.prompts, work / f"{name}-sampled.jsonl", config, results).out
        # Without their endings, since a build leaves out answers that were cut.
        rows = [json.loads(line) for line in sampled.read_bytes().splitlines()]
        kept = (json.dumps({"instruction": row["instruction"], "output": row["output"]}) + "\n" for row in rows)
        corpus = work / f"{name}-own.jsonl"
        corpus.write_text("".join(kept), "utf-8")
        config = CacheConfig(teacher=options.teacher, exact=True, attention=False)
        cache = build_cache(corpus, work / f"{name}-cache", config)
        scores = evaluate(model, EvalConfig(from_cache=cache.location), results).agreement
        return "{kl:.3f} ({kl_low:.3f} to {kl_high:.3f})".format(**scores)

    students = {}
    for rounds in (0, options.rounds):
        folder = work / f"rounds-{rounds}"  # with results of its own, so that each pays for its cache
        config = DistilConfig(student=options.student, minutes=options.minutes, rounds=rounds)
        students[folder.name] = distil(options.teacher, options.chats, folder / "student", config, folder / "results")
    rows = [("teacher", "", None, share_that_stops(options.teacher, "teacher"))]
    for name, made in students.items():
        rows.append((name, own_kl(made.model, name), made.student.kl, share_that_stops(made.model, name)))
    print_table(["", "KL on its own answers", "on held-out chats", "greedy answers that stop"], rows)


if __name__ == "__main__":
    main()
