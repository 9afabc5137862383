"""How often each ranking puts the teacher of a public student first.

    python benchmarks/attribution.py DATA

DATA holds AlpacaEval's published answers as MODEL.json or MODEL.json.gz, at any depth. The default ranking was chosen
on these students, so its figures flatter it.
"""

import argparse
import tempfile
from pathlib import Path

from teachercache.attribution import StudyConfig, study
from teachercache.runtime.terminal import print_table

# Model-labelled from their makers' accounts. Each is listed under the candidate that is nearest to its teacher.
STUDENTS = {
    "text_davinci_003": ["alpaca-7b", "alpaca-farm-ppo-human"],
    "gpt-3.5-turbo-0301": ["vicuna-7b", "vicuna-33b-v1.3", "baize-v2-7b", "phi-2-sft", "recycled-wizardlm-7b-v1.0"],
    "gpt4_0314": ["openchat-13b", "nous-hermes-13b", "OpenHermes-2.5-Mistral-7B"],
    "gpt4_1106_preview": ["Llama-3-8B-Instruct-SkillMix"],
}
RIVALS = {  # which join those four teachers
    "Claude 2, Llama 2": ["claude-2", "llama-2-70b-chat-hf"],
    "two more of OpenAI's": ["gpt-3.5-turbo-1106", "gpt-4o-2024-05-13"],
}
CONFIGS = [
    StudyConfig(method=["combined"]),
    # The classifiers count words, so whole answers would let them go by length. They would also take far longer.
    StudyConfig(method=["templates", "bow", "ngrams", "cosine"], max_words=60),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    files = {path.name.partition(".json")[0]: path for path in parser.parse_args().data.rglob("*.json*")}
    students = [(teacher, files[name]) for teacher, names in STUDENTS.items() for name in names]
    right: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for rivals in RIVALS.values():
            candidates = {name: files[name] for name in [*STUDENTS, *rivals]}
            for config in CONFIGS:
                tables = study(students, candidates, Path(scratch, "study"), config, Path(scratch, "results")).tables
                for method, total, first, _ in tables["verdicts"].rows:
                    right.setdefault(method, []).append(f"{first} of {total}")
    print_table(["method", *(f"with {name}" for name in RIVALS)], [(method, *row) for method, row in right.items()])


if __name__ == "__main__":
    main()
