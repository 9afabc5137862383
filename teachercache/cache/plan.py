"""What a build will store, worked out before any of it is written.

Whatever is chosen here follows from the corpus, the teacher and the options, and never from the machine's free memory
or disk. So shards and resumed builds choose alike.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from teachercache import __version__
from teachercache.batches.hidden_codes import SPACING
from teachercache.batches.ragged import triangle
from teachercache.cache.build_options import DEFAULT_BITS, TOP_K_ONLY, CacheConfig
from teachercache.cache.served_caches import served_options, served_summary
from teachercache.cache.store.manifest import Fingerprints, Manifest, TeacherSummary, array_encodings
from teachercache.cache.task_teacher import TaskTeacher, check_rows, prompted
from teachercache.cache.teacher_pass import TeacherPass, check_maps_fit
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint
from teachercache.model.loading import check_fit, hub_commit, public_name
from teachercache.model.marks import Mark
from teachercache.model.prefixes import SAMPLE_ROWS
from teachercache.model.teacher import LocalTeacher, Teacher
from teachercache.model.text_settings import layout_of
from teachercache.options import flag
from teachercache.runtime.devices import choose_device, token_budget
from teachercache.runtime.terminal import announce
from teachercache.text.sequences import Sequences, read_sequences
from teachercache.text.task import Task, read_task
from teachercache.text.text_options import TextOptions

# Where attention maps are cheap. BabyLM's longest lines, its stories, have a median of 47 tokens and 97 cells a token.
SENTENCE_TOKENS = 100  # in the median row
SENTENCE_CELLS = 128  # of a map, for each token
SMALL_MAPS = 5 * 10**8  # bytes: of the longest row, and of a corpus in which a few long rows hold most of the cells
HUGE_MAPS = 50 * 10**9  # bytes
SMOOTH_TOKENS = 250 * 10**6  # a larger corpus is seldom trained on more often than a sampled tail allows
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
    teacher_name: str  # its folder or its Hub id

    def tokens_in(self, parts: Iterable[int]) -> int:
        size = self.manifest.part_size
        return sum(int(self.corpus.lengths[part * size : (part + 1) * size].sum()) for part in parts)


def plan_build(locations: Sources, config: CacheConfig) -> Plan:
    """Tokenise the corpus and load the teacher. What can be refused without them is refused first."""
    if config.mark:
        Mark(config.mark)
    if config.endpoint is not None:
        config = served_options(config)
    elif config.served_model:
        raise TeacherCacheError("--served-model names a model on a server. Give its URL with --endpoint.")
    commit = hub_commit(config.teacher, config.revision)  # so that every file is of one commit, which a repair loads
    source = ModelSource(config.teacher, commit or config.revision, config.allow_pickle)
    architecture = source.config.get_text_config()
    layers = _attention_layers(config, architecture.num_hidden_layers)
    _check_targets(config, architecture.vocab_size)
    if task := read_task(config, config.encoding):
        return _plan_task(locations, source, task, config)
    if config.endpoint is not None:
        from teachercache.model.served.served_teacher import ServedTeacher  # OpenAI's client takes a second to import

        served = ServedTeacher(source, config.top_k, config)
        corpus = _read_corpus(locations, source, config)
        served.check_length(corpus.longest + 1)
        return plan_with(served, source, corpus, config)

    device = choose_device(config.device)
    corpus = _read_corpus(locations, source, config)
    maps = len(layers) * getattr(architecture, "num_attention_heads", 1)
    automatic = config.attention is None and config.layers is None
    reason = _why_no_maps(corpus, maps) if automatic else None
    if not reason:
        check_maps_fit(corpus.longest, maps, device)
    teacher = LocalTeacher(source, config.device, config.precision, () if reason else layers, config.max_memory)
    if automatic and not teacher.model.gives_maps():
        teacher.shape = replace(teacher.shape, attention_layers=())
        announce("Keeping no attention maps, since the teacher does not have one for each layer.")
    elif reason:
        announce(f"Keeping no attention maps, since {reason}. To train with --kd attention, build with --attention.")
    elif automatic:
        size = decimal(2 * maps * int(triangle(corpus.lengths).sum()))
        announce(f"Keeping attention maps, since the rows are short. They take up to {size}; --no-attention saves it.")
    return plan_with(teacher, source, corpus, config)


def _plan_task(locations: Sources, source: ModelSource, task: Task, config: CacheConfig) -> Plan:
    for name in ("endpoint", "exact", "hidden_bits", "attention", "layers"):
        if getattr(config, name):
            raise TeacherCacheError(f"A task's cache holds only the top k of a local teacher. Leave out {flag(name)}.")
    own = layout_of(replace(source), config)  # a copy, whose tokenizer keeps the teacher's template
    layout_of(source, config).for_a_task()
    corpus = _read_corpus(locations, source, config.model_copy(update={"chat_template": None, "template_var": None}))
    check_rows(corpus, task)
    local = LocalTeacher(source, config.device, config.precision, (), config.max_memory)
    shape = replace(local.shape, top_k=config.top_k)
    teacher = TaskTeacher(prompted(local, task, own, corpus), task, corpus.layout, shape, local.fingerprint)
    teacher.precision = local.precision
    return plan_with(teacher, source, corpus, config.model_copy(update=TOP_K_ONLY))


def plan_with(teacher: Teacher, source: ModelSource, corpus: Sequences, config: CacheConfig) -> Plan:
    """The plan for caching any teacher on a corpus."""
    shape = teacher.shape
    head = teacher.head
    tokens = int(corpus.lengths.sum())
    _check_targets(config, shape.vocab_size)
    if config.attention and not shape.attention_layers:
        raise TeacherCacheError(f"{source.name} was loaded without attention maps. Build with --no-attention.")
    layers = () if config.attention is False else shape.attention_layers
    bits = config.hidden_bits if head and not config.exact else 0
    if bits is None and tokens > SMOOTH_TOKENS:
        announce(f"Keeping no smooth tail for so large a corpus. For many epochs, pass --hidden-bits {DEFAULT_BITS}.")
        bits = 0
    resolved = corpus.layout.options.model_dump(include=set(TextOptions.model_fields)) | {
        "samples": min(config.samples, shape.vocab_size - config.top_k),
        "hidden_bits": DEFAULT_BITS if bits is None else bits,
        "attention": bool(layers),
        "layers": ",".join(map(str, layers)),
        "precision": teacher.precision,
    }
    config = config.model_copy(update=resolved)
    teacher_pass = TeacherPass(teacher, corpus, config)
    row_shapes = teacher_pass.row_shapes() | ({"target_mask": ()} if corpus.has_mask else {})
    # A pass ends with its part, and one of a streamed teacher, or after a prefix, has many rows.
    streamed = isinstance(teacher, LocalTeacher) and teacher.budget > token_budget(teacher.device)
    cost = np.mean([teacher_pass.cost(row) for row in corpus.read(0, SAMPLE_ROWS)])
    least_records = int(PART_PASSES * teacher.budget / cost) if streamed or teacher.prefix else 0
    manifest = Manifest(
        written_by=f"teachercache {__version__}",
        options=config.identity(),
        teacher=TeacherSummary(
            name=public_name(config.teacher),
            local=Path(config.teacher).exists(),
            revision=source.revision,
            vocab_size=shape.vocab_size,
            layers=shape.layers,
            attention_layers=layers,
            logit_scale=head.scale if head else 1.0,
            logit_softcap=head.softcap if head else None,
        ),
        served=served_summary(teacher) if config.endpoint is not None else None,
        fingerprints=Fingerprints(
            teacher_weights=teacher.fingerprint,
            teacher_config=config_fingerprint(source.name, source.revision),
            tokenizer=tokenizer_fingerprint(source.tokenizer),
            tokens=corpus.fingerprint,
            mark=teacher_pass.mark.fingerprint if teacher_pass.mark else None,
        ),
        sources=[file.model_copy(update={"name": public_name(file.name)}) for file in corpus.sources],
        rows=corpus.counts,
        sentences=len(corpus),
        tokens=tokens,
        longest=corpus.longest,
        block_size=corpus.block_size,
        part_size=part_size(len(corpus), corpus.block_size, least_records),
        arrays=array_encodings(shape.vocab_size, row_shapes),
    )
    return Plan(source, corpus, teacher_pass, manifest, config.teacher)


def part_size(records: int, block_size: int, least: int = 0) -> int:
    return block_size * max(MIN_PART_BLOCKS, -(-records // (block_size * MOST_PARTS_BUILT)), -(-least // block_size))


def _read_corpus(locations: Sources, source: ModelSource, config: CacheConfig) -> Sequences:
    paths = [locations] if isinstance(locations, str | Path) else locations
    corpus = read_sequences(paths, layout_of(source, config), config.limit, config.seed, config.skip)
    announce(corpus.describe())
    check_fit(source.config, "teacher", corpus.longest, corpus.largest_id)
    return corpus


def _why_no_maps(corpus: Sequences, maps: int) -> str | None:
    """Why so many attention maps for each row would be wasteful, or None if they are cheap."""
    cells = triangle(corpus.lengths)
    size = 2 * maps * int(cells.sum())  # in fp16
    mostly_long = cells.sum() > SENTENCE_CELLS * corpus.lengths.sum() and size > SMALL_MAPS
    if corpus.counts.conversations:
        return f"they would take {decimal(size)} for conversations"
    if np.median(corpus.lengths) > SENTENCE_TOKENS or mostly_long or 2 * maps * int(cells.max()) > SMALL_MAPS:
        return f"they would take {decimal(size)} for such long rows"
    return f"they would take {decimal(size)} for so many rows" if size > HUGE_MAPS else None


def _check_targets(config: CacheConfig, vocab_size: int) -> None:
    if config.top_k > vocab_size:
        raise TeacherCacheError(f"--top-k {config.top_k} is more than the teacher's {vocab_size:,} tokens. Lower it.")
    if config.hidden_bits and config.hidden_bits not in SPACING:
        raise TeacherCacheError(f"--hidden-bits {config.hidden_bits}: choose 2, 4 or 8, or 0 to keep no hidden state.")
    if config.hidden_bits and config.exact:
        raise TeacherCacheError("--exact keeps the hidden state in 16 bits. Leave out --hidden-bits, or --exact.")


def _attention_layers(config: CacheConfig, depth: int) -> tuple[int, ...]:
    if config.layers is None:
        return () if config.attention is False else tuple(range(depth))
    if config.attention is False:
        raise TeacherCacheError("--layers chooses attention maps, and --no-attention keeps none. Give only one.")
    names = [name.strip() for name in config.layers.split(",")]
    if not all(name.isdecimal() and int(name) < depth for name in names):
        raise TeacherCacheError(f"--layers {config.layers}: list layers from 0 to {depth - 1}, as in 0,{depth - 1}.")
    return tuple(sorted(set(map(int, names))))
