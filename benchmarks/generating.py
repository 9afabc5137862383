"""`tc generate` against transformers' `generate` in sorted batches, and llama.cpp's server, with start-up counted."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from teachercache.model.cpu.allocator import keep_large_blocks, tune_torch
from teachercache.runtime.terminal import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 32
NEW_TOKENS = 256
TEMPERATURE = 0.7


def with_transformers(prompts: Path, out: Path, dtype: str) -> None:
    tune_torch()
    keep_large_blocks()
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    asked = sorted(json.loads(prompts.read_text()), key=lambda prompt: len(tokenizer.encode(prompt)))
    with out.open("w") as file:
        for start in range(0, len(asked), BATCH_SIZE):
            chats = [[{"role": "user", "content": prompt}] for prompt in asked[start : start + BATCH_SIZE]]
            inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
            sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "max_new_tokens": NEW_TOKENS}
            new = model.generate(**inputs.to(model.device), **sampling)[:, inputs["input_ids"].shape[1] :]
            file.writelines(json.dumps({"output": x}) + "\n" for x in tokenizer.batch_decode(new, True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a table with an `instruction` column, such as AlpacaEval's")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--endpoint", help="also ask the same model on this server, which has started already")
    parser.add_argument("--transformers", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--dtype", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.transformers:
        return with_transformers(options.prompts, options.transformers, options.dtype)
    from teachercache.model.loading import load_tokenizer
    from teachercache.runtime.devices import choose_device, has_fast_bf16
    from teachercache.text.readers.tables import read_rows

    asked = [row.text("instruction", "") for row in read_rows(options.prompts, ["instruction"])]
    tokenizer = load_tokenizer(MODEL)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        prompts = Path(scratch, "prompts.json")
        prompts.write_text(json.dumps(asked[:: len(asked) // options.limit][: options.limit]))
        ours = [sys.executable, "-m", "teachercache", "generate", prompts, "--model", MODEL, "--results", scratch]
        ours += ["--max-new-tokens", str(NEW_TOKENS), "--temperature", str(TEMPERATURE)]
        dtypes = ["bfloat16", "float32"] if has_fast_bf16(choose_device("auto")) else ["float32"]
        theirs = [sys.executable, __file__, prompts, "--dtype"]
        sides = {f"transformers in {dtype}": [*theirs, dtype, "--transformers"] for dtype in dtypes}
        sides["tc generate"] = [*ours, "--out"]
        if options.endpoint:
            sides["the server"] = [*ours, "--endpoint", options.endpoint, "--concurrency", str(BATCH_SIZE), "--out"]
        for name, command in sides.items():
            started = time.perf_counter()
            out = Path(scratch, f"{name}.jsonl")
            subprocess.run([*command, out], check=True, capture_output=True)
            seconds = time.perf_counter() - started
            tokens = sum(len(tokenizer.encode(json.loads(line)["output"])) for line in out.read_text().split("\n")[:-1])
            rows.append((name, tokens, seconds, tokens / seconds))
    fastest = max(row[3] for row in rows[: len(dtypes)])
    print_table(["", "tokens", "seconds", "tokens a second", "times"], [(*row, row[3] / fastest) for row in rows])


if __name__ == "__main__":
    main()
