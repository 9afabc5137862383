"""GGUF files as llama.cpp itself measures them: size, KL and top-1 agreement on some text, and speed."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from teachercache.train.exporting.llama_cpp import run_program

CONTEXT = 256  # llama-perplexity reads the text in pieces of this length, and scores the second half of each


@dataclass(frozen=True)
class GgufScores:
    bytes: int
    kl: float  # from the unquantised file
    kl_error: float  # standard
    top1_agreement: float
    tokens_per_second: float  # generating one answer

    def described(self) -> dict[str, str]:
        low, high = (self.kl + sign * 1.96 * self.kl_error for sign in (-1, 1))
        return {
            "size": f"{self.bytes / 1e6:,.1f} MB",
            "KL to the teacher": f"{self.kl:z.4f} ({low:z.4f} to {high:z.4f})",
            "top-1 agreement": f"{self.top1_agreement:.1%}",
            "tokens a second, generating": f"{self.tokens_per_second:.1f}",
        }


def text_options(text: Path, pieces: int = 1) -> list[object]:
    """The arguments with which one of llama.cpp's programs reads a file as it is, so many pieces at a time."""
    batch = ["--batch-size", pieces * CONTEXT, "--ubatch-size", pieces * CONTEXT]
    return ["--file", text, "--no-escape", "--ctx-size", CONTEXT, *batch, "-t", torch.get_num_threads()]


def measure_teacher(whole: Path, text: Path, logits: Path) -> GgufScores:
    """Store the unquantised file's `logits` on a text, for `measure`."""
    run_program(
        "score the teacher", "llama-perplexity", "-m", whole, *text_options(text), "--kl-divergence-base", logits
    )
    return GgufScores(whole.stat().st_size, 0.0, 0.0, 1.0, _speed(whole))


def measure(file: Path, text: Path, logits: Path) -> GgufScores:
    arguments = [*text_options(text), "--kl-divergence-base", logits, "--kl-divergence"]
    said = run_program("score the student", "llama-perplexity", "-m", file, *arguments)
    [(kl, error)] = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", said)
    [same] = re.findall(r"Same top p: +(\S+)", said)
    return GgufScores(file.stat().st_size, float(kl), float(error), float(same) / 100, _speed(file))


def _speed(file: Path) -> float:
    options = ["-p", 0, "-n", 16, "-r", 5, "-t", torch.get_num_threads(), "-o", "jsonl"]
    said = run_program("time the model", "llama-bench", "-m", file, *options)
    [report] = [json.loads(line) for line in said.splitlines() if line.startswith("{")]
    return float(max(report["samples_ts"]))  # other work only ever slows a trial
