"""A student's model card: where it came from, how to make it again, and its scores."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData, hf_hub_download

from teachercache import __version__
from teachercache.model.finding import ModelSource
from teachercache.options import flag
from teachercache.runtime.devices import choose_device, describe_hardware
from teachercache.runtime.terminal import count
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.showcase import Showcase


def score_rows(teacher: Showcase, student: Showcase) -> list[tuple[str, str, str]]:
    """The table of the two models: each measure, the teacher's value and the student's."""
    forms = {
        "parameters": "{.parameters:,}",
        "tokens a second, generating": "{.tokens_per_second:.1f}",
        "perplexity": "{.perplexity:.2f}",
        "KL to the teacher": "{.kl:z.3f}",
        "top-1 agreement": "{.top1_agreement:.1%}",
    }
    return [(measure, form.format(teacher), form.format(student)) for measure, form in forms.items()]


def model_card(
    teacher: ModelSource,
    start: ModelSource | None,
    corpus: list[str],
    config: DistilConfig,
    tokens: int,
    scores: list[tuple[str, str, str]],
) -> str:
    """The card as Markdown. `start` is the model that the student began as, if it was not cut from the teacher.

    It may be published, so of a local path it gives only the last step.
    """
    parents = {"Teacher": teacher} | ({"Started as": start} if start else {})
    licences = {role: _licence(source) for role, source in parents.items()}
    on_the_hub = [source.name for source in parents.values() if not Path(source.name).exists()]
    agreed = licences["Teacher"] if len(set(licences.values())) == 1 else None
    header = ModelCardData(
        base_model=on_the_hub or None,
        license=agreed,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["distillation"],
    )
    words = ["tc", "distil", _short(teacher.name), *map(_short, corpus), "--out", "student"]
    for name, value in config.model_dump(exclude_unset=True, exclude_none=True, exclude={"name", "device"}).items():
        for each in value if isinstance(value, list) else [value]:
            if each is False and type(config).model_fields[name].default is False:  # it has no --no- flag
                continue
            words += (
                [flag(name if each else f"no_{name}")] if isinstance(each, bool) else [flag(name), _short(str(each))]
            )
    facts = [
        f"{role}: {_short(source.name)}, licence {licences[role] or 'not stated'}" for role, source in parents.items()
    ]
    facts += [f"Data: {', '.join(map(_short, corpus))}", f"Trained on: about {tokens:,} tokens"]
    hardware = describe_hardware(device := choose_device(config.device))
    where = (
        f"{hardware['cpu']}, with {count(hardware['threads'], 'thread')}"
        if device.type == "cpu"
        else hardware["device"]
    )
    facts.append(f"Speed measured on: {where}")
    return "\n".join(
        [
            f"---\n{header.to_yaml()}\n---\n",
            "# A distilled language model\n",
            f"Made by teachercache {__version__}. The terms of its teacher and of its data may apply to it.\n",
            _verbatim("\n".join(facts)),
            _verbatim(shlex.join(words)),
            "Scores are on rows of that data which it did not train on.\n",
            "| | Teacher | Student |\n|---|---|---|",
            *(f"| {' | '.join(row)} |" for row in scores),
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


def _short(location: str) -> str:
    is_path = location.startswith(("/", "~", ".")) and "\n" not in location
    return Path(location).name or location if is_path else location


def _verbatim(text: str) -> str:
    """A code block that no text can end early."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}\n"
