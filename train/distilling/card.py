"""A student's model card: where it came from, how to make it again, and its scores."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData, hf_hub_download

from teachercache import __version__
from teachercache.model.finding import ModelSource
from teachercache.model.loading import public_name
from teachercache.options import flag
from teachercache.runtime.devices import choose_device, describe_hardware
from teachercache.runtime.terminal import count
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.showcase import Showcase

COLUMNS = ("teacher", "untrained start", "student")


def score_rows(teacher: Showcase, start: Showcase, student: Showcase) -> list[tuple[str, ...]]:
    """The table of the three models: each measure, and its value for each. Brackets hold 95% intervals."""
    forms = {
        "parameters": "{0.parameters:,}",
        "tokens a second, generating": "{0.tokens_per_second:.1f}",
        "targets scored": "{0.tokens:,}",
        "perplexity": "{0.perplexity:.2f} ({0.perplexity_low:.2f} to {0.perplexity_high:.2f})",
        "KL to the teacher": "{0.kl:z.3f} ({0.kl_low:z.3f} to {0.kl_high:z.3f})",
        "top-1 agreement": "{0.top1_agreement:.1%} ({0.top1_low:.1%} to {0.top1_high:.1%})",
    }
    models = (teacher, start, student)
    rows = [(measure, *map(form.format, models)) for measure, form in forms.items()]
    return [*rows, ("sample answers that loop", *(f"{sum(x.loops)} of {len(x.loops)}" for x in models))]


def model_card(
    teacher: ModelSource,
    start: ModelSource | None,
    corpus: list[str],
    config: DistilConfig,
    tokens: int,
    scores: list[tuple[str, ...]],
    failure: str | None,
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
    words = ["tc", "distil", public_name(teacher.name), *map(public_name, corpus), "--out", "student"]
    for name, value in config.model_dump(exclude_unset=True, exclude_none=True, exclude={"name", "device"}).items():
        if value is True:
            words.append(flag(name))
        elif value is False:
            words += [flag(f"no_{name}")] if type(config).model_fields[name].default else []
        elif name == "student" or (name == "chat_template" and "{" not in value):
            words += [flag(name), public_name(value)]
        else:
            for each in value if isinstance(value, list) else [value]:
                words += [flag(name), str(each)]
    facts = [
        f"{role}: {public_name(source.name)}, licence {licences[role] or 'not stated'}"
        for role, source in parents.items()
    ]
    facts += [f"Data: {', '.join(map(public_name, corpus))}", f"Trained on: about {tokens:,} targets"]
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
            "Scores are on text of that data which neither trained nor chose it. Brackets hold 95% intervals.\n",
            f"| | {' | '.join(map(str.capitalize, COLUMNS))} |\n|---|---|---|---|",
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


def _verbatim(text: str) -> str:
    """A code block that no text can end early."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}\n"
