"""What a step does to fit: gradient checkpointing, blocks of attention, maps read late, and smaller passes."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import tiny
from accelerators import memory_for
from runs import metric, run
from teachercache import CacheConfig, PackedModel, TeacherCache, TeacherCacheError, build_cache
from teachercache.model import attention
from teachercache.train import LossConfig, distillation_loss


def gradient_and_bytes(model, batch, config):
    """The gradient, and the size of the activations that autograd kept for it."""
    student = PackedModel(model.train())
    kept = {}
    weights = {parameter.data_ptr() for parameter in model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(0)
    with saved_tensors_hooks(keep, lambda tensor: tensor):
        output = student(batch, attention=config.uses_attention)
    gradient = tiny.gradient(model, distillation_loss(output, batch, config).loss)
    return gradient, sum(size for place, size in kept.items() if place not in weights)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])  # with dropout, without, and padded
def test_gradient_checkpointing_that_a_user_turns_on_gives_the_plain_gradient(caches, kind, reentrant):
    batch = next(iter(TeacherCache.open(caches["sampled"]).loader(8)))
    config = LossConfig(kd="both")
    plain, before = gradient_and_bytes(model := tiny.model(kind, 1), batch, config)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours, after = gradient_and_bytes(model, batch, config)
    assert tiny.distance(ours, plain) < 1e-6
    assert after < before / 4


def test_the_flag_changes_no_loss(caches):
    run(caches["sampled"], "plain", kd="both")
    run(caches["sampled"], "checkpointed", kd="both", gradient_checkpointing=True)
    assert metric("checkpointed") == pytest.approx(metric("plain"), rel=1e-6)


def test_with_dropout_memory_grows_in_step_with_a_rows_length(monkeypatch):
    monkeypatch.setattr(attention, "QUERIES", 64)
    short, long = (gradient_and_bytes(tiny.model(), tiny.batch([n]), LossConfig(kd="none"))[1] for n in (128, 512))
    assert long < 4.1 * short


@pytest.mark.parametrize("kind", ["gemma2", "gpt2"])
def test_attention_in_blocks_has_the_gradient_of_its_forward_pass(kind, monkeypatch):
    batch = tiny.batch([70, 3])
    config = LossConfig(kd="none")
    model = tiny.model(kind)
    plain, _ = gradient_and_bytes(model, batch, config)
    monkeypatch.setattr(attention, "QUERIES", 64)
    ours, _ = gradient_and_bytes(model, batch, config)
    if kind == "gpt2":  # its dropout is drawn in another order, so compare with blocks that are not run again
        monkeypatch.setattr(attention, "checkpoint", lambda work, *inputs, **_: work(*inputs))
        plain, _ = gradient_and_bytes(model, batch, config)
    assert tiny.distance(ours, plain) < 1e-5


def test_long_rows_maps_are_read_a_micro_batch_at_a_time(caches, corpus, teacher, small_parts, monkeypatch):
    build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=12))
    options = {"kd": "both", "micro_batch_tokens": 1, "steps": 2}
    read = TeacherCache.read
    rows = []

    def reading(cache, start, stop, arrays):
        rows.extend([stop - start] if "attention" in arrays else [])
        return read(cache, start, stop, arrays)

    with monkeypatch.context() as patch:
        patch.setattr(TeacherCache, "read", reading)
        run("cache", "late", **options)
    monkeypatch.setattr("teachercache.train.run.feed.LONG_ROWS_BLOCK", 0)
    run("cache", "early", **options)
    assert metric("late") == metric("early")
    assert rows == [1] * 9  # one to rehearse the loss, and two steps of four


def test_out_of_memory_halves_the_pass_down_to_one_row(caches, held_out, capsys):
    options = {"dropout": 0, "batch_size": 16, "validation": held_out, "validate_every": 2}
    run(caches["sampled"], "roomy", **options)
    with memory_for(60):
        run(caches["sampled"], "tight", **options)
    assert "ran out of memory. Going on" in capsys.readouterr().err
    for name in ("loss", "val_loss"):
        assert metric("tight", name) == pytest.approx(metric("roomy", name), rel=1e-4)
    with memory_for(20), pytest.raises(TeacherCacheError, match=r"a single row\. Try --gradient-checkpointing"):
        run(caches["sampled"], "starved", **options)


def test_a_student_whose_optimiser_does_not_fit_gets_the_ways_out(caches, monkeypatch):
    def starved(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim.AdamW, "step", starved)
    with pytest.raises(TeacherCacheError, match="--lora"):
        run(caches["sampled"])
