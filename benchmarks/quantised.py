"""Quantised students beside llama-quantize's files, by llama-perplexity's KL and on BLiMP, and the README's picture.

    python benchmarks/quantised.py CORPUS... --other TEXT --work FOLDER --jobs Q4_0 IQ4_NL IQ4_NL:no-corpus

The first job needs the corpus, and its held-out rows are the text of the corpus's kind. The same command resumes.
"""

import argparse
import shutil
from pathlib import Path

from matplotlib.figure import Figure

from teachercache.evaluate import CompareConfig, compare
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.terminal import print_table
from teachercache.train import DistilConfig, distil, export
from teachercache.train.exporting.llama_cpp import run_program
from teachercache.train.quantising.measuring import GgufScores, measure, measure_teacher

OTHER_CHARACTERS = 16_000
WIDER = ["Q4_1", "Q5_0", "Q5_1"]  # types of llama-quantize's that only the picture has


def draw(theirs: dict[str, GgufScores], ours: dict[str, GgufScores], out: Path) -> None:
    figure = Figure((6, 3), dpi=120, layout="constrained")
    axes = figure.subplots()
    sides = [("llama-quantize --imatrix", theirs, "#7b848e", "left"), ("tc distil", ours, "#1f6fb2", "right")]
    for label, files, colour, alignment in sides:
        points = {kind: (scores.bytes / 1e6, scores.kl) for kind, scores in files.items()}
        axes.scatter(*zip(*points.values(), strict=True), color=colour, label=label)
        for kind, point in points.items():
            offset = (6 if alignment == "left" else -6, -3)
            axes.annotate(kind, point, offset, textcoords="offset points", ha=alignment, fontsize=8, color=colour)
    axes.margins(0.14)
    axes.set(xlabel="File size, MB", ylabel="KL to the teacher (lower is better)", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--other", type=Path, required=True, help="a text of another kind")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--jobs", nargs="+", default=["Q4_0", "IQ4_NL", "IQ4_NL:no-corpus"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--blimp", help="BLiMP's folder. The first job's two files are compared on it")
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    keep_large_blocks()
    work = options.work
    files = {}  # llama-quantize's and ours, of each job
    for job in options.jobs:
        kind, _, alone = job.partition(":")
        folder = work / job.replace(":", "-")
        results = folder / "results"  # its own, or a later job would have an earlier one's cache for nothing
        config = DistilConfig(gguf=kind, minutes=options.minutes)
        made = distil(options.model, [] if alone else options.corpus, folder / "student", config, results)
        print(job, {name: scores.kl for name, scores in made.files.items()}, flush=True)
        files[job] = results / "runs" / made.run / "gguf" / "theirs.gguf", made.model / "model.gguf"

    theirs, ours = files[options.jobs[0]]
    whole = work / "whole.gguf"
    if not whole.exists():
        export(options.model, "F16", whole)
    (work / "other.txt").write_text(options.other.read_text("utf-8")[:OTHER_CHARACTERS], "utf-8")
    rows = []
    for name, text in [("other text", work / "other.txt"), ("the corpus's kind", theirs.with_name("test.txt"))]:
        measure_teacher(whole, text, work / "logits")
        scores = {job: [measure(file, text, work / "logits") for file in pair] for job, pair in files.items()}
        rows += [
            (job, name, a.kl, b.kl, b.kl / a.kl, a.top1_agreement, b.top1_agreement) for job, (a, b) in scores.items()
        ]
    print_table(["job", "text", "their KL", "ours", "share", "their top-1", "ours"], sorted(rows))

    if options.picture:
        sides = [{job: pair[side] for job, pair in scores.items() if ":" not in job} for side in (0, 1)]
        for kind in WIDER:
            importance = theirs.with_name("importance.gguf")
            run_program("quantise", "llama-quantize", "--imatrix", importance, whole, work / "wider.gguf", kind)
            sides[0][kind] = measure(work / "wider.gguf", text, work / "logits")
        draw(*sides, options.picture)
    if options.blimp:
        peer = shutil.copytree(ours.parent, work / "peer", dirs_exist_ok=True)
        shutil.copyfile(theirs, peer / "model.gguf")
        compared = compare(ours.parent, peer, CompareConfig(blimp=options.blimp, limit=100), work / "results")
        print(next(each for each in compared.differences if each.phenomenon is None))


if __name__ == "__main__":
    main()
