"""A student's model card: where it came from, how to make it again, and its scores."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData, hf_hub_download

from teachercache import __version__
from teachercache.generation.generate_options import RequestOptions
from teachercache.model.finding import ModelSource
from teachercache.model.loading import public_name
from teachercache.options import Role, flag
from teachercache.runtime.devices import choose_device, describe_hardware
from teachercache.runtime.terminal import count
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.run.training import TrainResult

_MARKUP = r"[|<>\[\]`\n]"  # which the name of a user's field could hold
COLUMNS = ("teacher", "untrained start", "student")


def score_rows(*models: Any) -> list[tuple[str, ...]]:
    """The table of some models: each measure that the last has, and its value for each."""
    columns = [model.described() for model in models]
    return [(measure, *(column.get(measure, "") for column in columns)) for measure in columns[-1]]


def model_card(
    teacher: ModelSource,
    start: ModelSource | None,
    corpus: Sequence[str],
    config: DistilConfig,
    trained: TrainResult,
    scores: list[tuple[str, ...]],
    failure: str | None,
    notes: Sequence[str] = (),
    columns: Sequence[str] = COLUMNS,
) -> str:
    """The card as Markdown. `start` is the model that the student began as, if it was not cut from the teacher.

    It may be published, so of a local path it gives only the last step, and of a server nothing.
    """
    parents = {"Teacher": teacher} | ({"Started as": start} if start else {})
    served = [teacher] if config.endpoint else []
    licences = {role: None if source in served else _licence(source) for role, source in parents.items()}
    on_the_hub = [x.name for x in parents.values() if x not in served and not Path(x.name).exists()]
    agreed = licences["Teacher"] if len(set(licences.values())) == 1 else None
    header = ModelCardData(
        base_model=on_the_hub or None,
        license=agreed,
        library_name="gguf" if config.gguf else "transformers",
        pipeline_tag="text-generation",
        tags=["distillation"],
    )
    words = ["tc", "distil", public_name(teacher.name), *map(public_name, corpus), "--out", "student"]
    words += ["--endpoint", "URL"] if served else []
    private = {"name", "device", *RequestOptions.model_fields}
    for name, value in config.model_dump(exclude_unset=True, exclude_none=True, exclude=private).items():
        if value is True:
            words.append(flag(name))
        elif value is False:
            words += [flag(f"no_{name}")] if type(config).model_fields[name].default else []
        elif name in config.names(Role.DATA | Role.MODEL) or (name == "chat_template" and "{" not in value):
            words += [flag(name), public_name(value)]
        else:
            for each in value if isinstance(value, list) else [value]:
                words += [flag(name), str(each)]
    facts = [
        f"{role}: {public_name(source.name)}, licence {licences[role] or 'not stated'}"
        for role, source in parents.items()
    ]
    tokens = trained.tokens * (trained.best_step or 0) // trained.steps
    facts += [f"Data: {', '.join(map(public_name, corpus)) or 'none given'}", f"Trained on: about {tokens:,} targets"]
    device = choose_device(config.device)
    hardware = describe_hardware(device)
    where = (
        f"{hardware['cpu']}, with {count(hardware['threads'], 'thread')}"
        if device.type == "cpu"
        else hardware["device"]
    )
    facts.append(f"Speed measured on: {where}")
    return "\n".join(
        [
            f"---\n{header.to_yaml()}\n---\n",
            f"# A failed distillation\n\n**{failure}**\n" if failure else "# A distilled language model\n",
            f"Made by teachercache {__version__}. The terms of its teacher and of its data may apply to it.\n",
            _verbatim("\n".join(facts)),
            _verbatim(shlex.join(words)),
            *(f"{note}\n" for note in notes),
            "Scores are on rows that neither trained nor chose it. Brackets hold 95% intervals.\n",
            f"| | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|",
            *(f"| {' | '.join(re.sub(_MARKUP, ' ', cell) for cell in row)} |" for row in scores),
            "",
        ]
    )


def _licence(source: ModelSource) -> str | None:
    """The licence that a model's own card names."""
    with suppress(Exception):  # no card, no network or no YAML; the Hub's client and the parser share no base class
        folder = Path(source.name)
        card = (
            folder / "README.md"
            if folder.exists()
            else hf_hub_download(source.name, "README.md", revision=source.revision)
        )
        licence = ModelCard(Path(card).read_text(encoding="utf-8"), ignore_metadata_errors=True).data.get("license")
        return licence if isinstance(licence, str) else None
    return None


def _verbatim(text: str) -> str:
    """A code block that no text can end early."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}\n"
