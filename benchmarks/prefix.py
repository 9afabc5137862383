"""A build and a generation whose rows have a prompt of 400 tokens and 20 of their own, with and without sharing."""

import json
import math
import tempfile
import time
from pathlib import Path

from teachercache.model.cpu.allocator import tune_torch
from teachercache.runtime.terminal import print_table, silenced

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = {True: 192, False: 12}  # about the same time for each
ANSWER_TOKENS = 4


def seconds_a_row(folder: Path, rows: int) -> tuple[float, float]:
    """Of the teacher's pass and of generating, without loading the model or reading the rows."""
    from teachercache import CacheConfig
    from teachercache.cache.plan import plan_build
    from teachercache.generation import GenerateConfig
    from teachercache.generation.local import LocalModel
    from teachercache.generation.prompts import read_prompts

    folder.mkdir()
    chats = [{"system": "word " * 390, "prompt": f"{i:03}" + " cat" * 12, "completion": "a b c"} for i in range(rows)]
    table = folder / "rows.jsonl"
    table.write_text("".join(json.dumps(row) + "\n" for row in chats))
    plan = plan_build(table, CacheConfig(teacher=MODEL, precision="fp32"))
    started = time.perf_counter()
    plan.teacher_pass.write_part(folder / "part", plan.manifest, 0, plan.corpus, range(rows))
    building = time.perf_counter() - started
    config = GenerateConfig(temperature=0, max_new_tokens=ANSWER_TOKENS)
    model = LocalModel(MODEL, config, folder)
    prompts = read_prompts(str(table), config)
    started = time.perf_counter()
    list(model.answer(prompts))
    return building / rows, (time.perf_counter() - started) / rows


def main() -> None:
    tune_torch()
    from teachercache.model import prefixes

    with tempfile.TemporaryDirectory() as scratch, silenced():
        shared = seconds_a_row(Path(scratch, "shared"), ROWS[True])
        prefixes.LEAST_SAVING = math.inf
        whole = seconds_a_row(Path(scratch, "whole"), ROWS[False])
    rows = [(job, 1 / a, 1 / b, b / a) for job, a, b in zip(["build", "generation"], shared, whole, strict=True)]
    print_table(["", "rows a second", "without sharing", "times"], rows)


if __name__ == "__main__":
    main()
