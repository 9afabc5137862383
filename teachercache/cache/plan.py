"""What a build will store, worked out before any of it is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from teachercache import __version__
from teachercache.batches.hidden_codes import SPACING
from teachercache.batches.ragged import triangle
from teachercache.cache.build_options import DEFAULT_BITS, CacheConfig
from teachercache.cache.served_caches import served_options
from teachercache.cache.store.manifest import (
    Fingerprints,
    Manifest,
    Served,
    TeacherSummary,
    array_encodings,
)
from teachercache.cache.teacher_pass import TeacherPass, check_maps_fit
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint
from teachercache.model.loading import check_fit, hub_commit
from teachercache.model.teacher import LocalTeacher, Teacher
from teachercache.model.text_settings import layout_of
from teachercache.runtime.devices import choose_device, token_budget
from teachercache.runtime.terminal import announce
from teachercache.text.sequences import Sequences, read_sequences

NOTE_ATTENTION = 10  # times the bytes of the logits
MIN_PART_BLOCKS = 8
PART_PASSES = 4
MOST_PARTS_BUILT = 256  # of at most 18 files each

Sources = str | Path | Sequence[str | Path]


@dataclass
class Plan:
    source: ModelSource  # of the teacher's config and tokenizer
    corpus: Sequences
    teacher_pass: TeacherPass
    manifest: Manifest


def plan_build(locations: Sources, config: CacheConfig) -> Plan:
    """Tokenise the corpus and load the teacher. What can be refused without them is refused first."""
    if config.endpoint is not None:
        config = served_options(config)
    elif config.served_model:
        raise TeacherCacheError("--served-model names a model on a server. Give its URL with --endpoint.")
    commit = hub_commit(config.teacher, config.revision)  # so that every file is of one commit, which a repair loads
    source = ModelSource(config.teacher, commit or config.revision, config.allow_pickle)
    architecture = source.config.get_text_config()
    layers = _attention_layers(config, architecture.num_hidden_layers)
    _check_top_k(config.top_k, architecture.vocab_size)
    _hidden_bits(config)
    if config.endpoint is not None:
        return _plan_served(locations, source, config)
    device, corpus = choose_device(config.device), _read_corpus(locations, source, config)
    check_maps_fit(corpus.longest, maps := len(layers) * getattr(architecture, "num_attention_heads", 1), device)
    _note_attention(corpus, config, maps)
    teacher = LocalTeacher(source, config.device, config.precision, layers, config.max_memory)
    return plan_with(teacher, source, corpus, config)


def plan_with(teacher: Teacher, source: ModelSource, corpus: Sequences, config: CacheConfig) -> Plan:
    """The plan for caching any teacher on a corpus."""
    shape, head = teacher.shape, teacher.head
    _check_top_k(config.top_k, shape.vocab_size)
    samples, layers = min(config.samples, shape.vocab_size - config.top_k), ",".join(map(str, shape.attention_layers))
    text = corpus.layout.options.model_dump(include={"max_length", "chat_template"})
    targets = {"samples": samples, "layers": layers, "hidden_bits": _hidden_bits(config) if head else 0}
    config = config.model_copy(update=text | targets | {"precision": teacher.precision, "attention": bool(layers)})
    teacher_pass = TeacherPass(teacher, config)
    manifest = Manifest(
        written_by=f"teachercache {__version__}",
        options=config.identity(),
        teacher=TeacherSummary(
            name=source.name,
            revision=source.revision,
            vocab_size=shape.vocab_size,
            layers=shape.layers,
            attention_layers=shape.attention_layers,
            logit_scale=head.scale if head else 1.0,
            logit_softcap=head.softcap if head else None,
        ),
        fingerprints=Fingerprints(
            teacher_weights=teacher.fingerprint,
            teacher_config=config_fingerprint(source.name, source.revision),
            tokenizer=tokenizer_fingerprint(source.tokenizer),
            tokens=corpus.fingerprint,
        ),
        sources=corpus.sources,
        rows=corpus.counts,
        sentences=len(corpus),
        tokens=int(corpus.lengths.sum()),
        longest=corpus.longest,
        block_size=corpus.block_size,
        part_size=part_size(len(corpus), corpus.block_size, _least_records(teacher, corpus)),
        arrays=array_encodings(
            shape.vocab_size, teacher_pass.row_shapes() | ({"target_mask": ()} if corpus.has_mask else {})
        ),
    )
    return Plan(source, corpus, teacher_pass, manifest)


def part_size(records: int, block_size: int, least: int = 0) -> int:
    return block_size * max(MIN_PART_BLOCKS, -(-records // (block_size * MOST_PARTS_BUILT)), -(-least // block_size))


def _least_records(teacher: Teacher, corpus: Sequences) -> int:
    """A pass ends with its part, so the large passes of a streamed teacher need large parts."""
    streamed = isinstance(teacher, LocalTeacher) and teacher.budget > token_budget(teacher.device)
    return int(PART_PASSES * teacher.budget / corpus.lengths.mean()) if streamed else 0


def _plan_served(locations: Sources, source: ModelSource, config: CacheConfig) -> Plan:
    from teachercache.model.served.served_teacher import ServedTeacher  # OpenAI's client takes a second to import

    teacher = ServedTeacher(source, config.top_k, config)
    corpus, server = _read_corpus(locations, source, config), teacher.server
    teacher.check_length(corpus.longest + 1)
    plan = plan_with(teacher, source, corpus, config)
    plan.manifest.served = Served(server=server.dialect.name, model=server.model, signature=teacher.signature)
    return plan


def _read_corpus(locations: Sources, source: ModelSource, config: CacheConfig) -> Sequences:
    paths = [locations] if isinstance(locations, str | Path) else locations
    corpus = read_sequences(paths, layout_of(source, config), config.limit, config.seed, config.skip)
    announce(corpus.describe())
    check_fit(source.config, "teacher", corpus.longest, corpus.largest_id)
    return corpus


def _note_attention(corpus: Sequences, config: CacheConfig, heads: int) -> None:
    """Say so if attention maps that were not asked for, of so many heads in all, would dwarf the logits."""
    maps, logits = (
        2 * heads * int(triangle(corpus.lengths).sum()),
        4 * (config.top_k + config.samples) * int(corpus.lengths.sum()),
    )
    if maps > NOTE_ATTENTION * logits and not config.model_fields_set & {"attention", "layers"}:
        announce(
            f"Attention maps will take up to {decimal(maps)}, {maps / logits:,.0f} times as much as the logits. "
            "Unless you train with --kd attention or both, leave them out with --no-attention."
        )


def _check_top_k(top_k: int, vocab_size: int) -> None:
    if top_k > vocab_size:
        raise TeacherCacheError(f"--top-k {top_k} is more than the teacher's {vocab_size:,} tokens. Lower it.")


def _hidden_bits(config: CacheConfig) -> int:
    """Beside attention maps a hidden state adds little to a cache's size, so there it is kept unless declined."""
    if (bits := config.hidden_bits) is None:
        return DEFAULT_BITS if config.attention and not config.exact else 0
    if bits and bits not in SPACING:
        raise TeacherCacheError(f"--hidden-bits {bits}: choose 2, 4 or 8, or 0 to keep no hidden state.")
    if bits and config.exact:
        raise TeacherCacheError("--exact keeps the hidden state in 16 bits. Leave out --hidden-bits, or --exact.")
    return bits


def _attention_layers(config: CacheConfig, depth: int) -> tuple[int, ...]:
    if config.layers is None:
        return tuple(range(depth if config.attention else 0))
    if not config.attention:
        raise TeacherCacheError("--layers chooses attention maps, and --no-attention keeps none. Give only one.")
    names = [name.strip() for name in config.layers.split(",")]
    if not all(name.isdecimal() and int(name) < depth for name in names):
        raise TeacherCacheError(f"--layers {config.layers}: list layers from 0 to {depth - 1}, as in 0,{depth - 1}.")
    return tuple(sorted(set(map(int, names))))
