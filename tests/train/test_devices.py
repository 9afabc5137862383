"""What keeps a first run on an accelerator safe, as far as a CPU can show it."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from accelerators import META, one_device
from runs import metric, run
from teachercache import PackedModel, TeacherCache
from teachercache.losses import fused
from teachercache.losses.distillation import Counts
from teachercache.model import attention
from teachercache.runtime import fast_paths
from teachercache.runtime.devices import choose_device
from teachercache.train import LossConfig, distillation_loss, doctor
from teachercache.train.run import training


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(fast_paths, "_verdicts", {})


def flash(q, k, v, starts, _, __, ___, *, scale, window_size, enable_gqa=False):
    """Stands in for torch's kernel, by its documented arguments."""
    pieces = zip(*(x.transpose(0, 1).split(starts.diff().tolist(), 1) for x in (q, k, v)), strict=True)
    outputs = []
    for piece in pieces:
        back = torch.arange(piece[0].shape[1])[:, None] - torch.arange(piece[0].shape[1])
        visible = (back >= -window_size[1]) & ((back <= window_size[0]) | (window_size[0] == -1))
        outputs.append(F.scaled_dot_product_attention(*piece, visible, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(outputs, 1).transpose(0, 1)


def raising(*_, **__):
    raise RuntimeError("no kernel image is available")


def wrong_backward(function):
    return lambda *inputs, **options: 2 * (output := function(*inputs, **options)) - output.detach()


def use_varlen(monkeypatch, kernel):
    monkeypatch.setattr(attention, "offers_varlen", lambda *_: True)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)


def use_graphs(monkeypatch, record):
    monkeypatch.setattr(training, "check_attention_mapping", lambda trainer, *_: trainer.use_graphs(record))


def break_fused(monkeypatch, change):
    monkeypatch.setattr(fused, "_accumulate", change(fused._accumulate))


BREAKS = {
    "variable-length attention, raising": lambda patch: use_varlen(patch, raising),
    "variable-length attention, forward": lambda patch: use_varlen(patch, lambda *x, **y: flash(*x, **y).flip(0)),
    "variable-length attention, backward": lambda patch: use_varlen(patch, wrong_backward(flash)),
    "the fused loss, raising": lambda patch: break_fused(patch, lambda _: raising),
    "the fused loss, backward": lambda patch: break_fused(patch, lambda add: lambda *x: add(*x) / 2),
    "CUDA graphs, raising": lambda patch: use_graphs(patch, raising),
    "CUDA graphs, stale": lambda patch: use_graphs(patch, lambda work: (result := work(), lambda: result)),
}


def test_a_broken_fast_path_is_switched_off_with_one_line_and_the_run_goes_on(caches, capsys):
    options = {"dropout": 0, "steps": 3, "lr": 1e-2}
    run(caches["sampled"], "plain", **options)
    for number, (name, damage) in enumerate(BREAKS.items()):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fast_paths, "_verdicts", {})
            damage(patch)
            run(caches["sampled"], f"broken{number}", **options)
        assert capsys.readouterr().err.count(f"going on without {name.split(',')[0]}") == 1, name
        assert metric(f"broken{number}") == pytest.approx(metric("plain"), rel=1e-4), name


@pytest.mark.parametrize("kind", ["llama", "mistral"])  # which has a sliding window
def test_sound_variable_length_attention_is_used(monkeypatch, capsys, kind):
    student = PackedModel(tiny.model(kind))
    batch = tiny.batch([9, 1, 4])
    calls = []
    plain = student(batch).hidden
    use_varlen(monkeypatch, lambda q, *rest, **options: calls.append(len(q)) or flash(q, *rest, **options))
    assert tiny.distance(student(batch).hidden.detach(), plain.detach()) < 1e-5
    assert calls[2:] == [14, 14]
    assert not capsys.readouterr().err


def test_the_doctor_names_a_broken_path(tc, monkeypatch):
    monkeypatch.setattr(doctor, "SECONDS", 0)
    found = tc("doctor", "--device", "cpu", "--json").json
    assert found["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert min(found["timing"].values()) > 0
    assert list(found["fast_paths"].values()) == [*["ok"] * 4, *["not offered on this device"] * 3]
    break_fused(monkeypatch, lambda _: raising)
    fast_paths._verdicts.clear()  # as in a new process
    assert "off: it failed with RuntimeError (no kernel image" in tc("doctor", "--device", "cpu").out


@pytest.mark.parametrize(("form", "kind"), [("sampled", "llama"), ("exact", "gemma2"), ("bucket", "gpt2")])
def test_a_step_keeps_its_tensors_on_the_device(caches, form, kind):
    changes = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3} if kind == "llama" else {}
    student = PackedModel(tiny.model(kind, **changes)).train().to(META)
    config = LossConfig(kd="logits" if form == "bucket" else "both", kl_average="sentences")
    batch = next(iter(TeacherCache.open(caches[form]).loader(8)))
    counts = Counts.of(batch)
    batch = batch.to(META)
    fast_paths._verdicts[fused.FUSED_LOSS, META, torch.float32] = True  # a check needs values
    with one_device() as calls:
        distillation_loss(student(batch, attention=config.uses_attention), batch, config, counts).loss.backward()
    assert all(parameter.grad.device == META for parameter in student.parameters())
    assert not any("adaptive_avg_pool" in str(function) for function, _ in calls)  # MPS cannot pool 9 heads to 4


@pytest.mark.parametrize("kind", ["gpt2", "phi"])
def test_attention_never_goes_to_cudnn(monkeypatch, kind):
    allowed = []
    student = PackedModel(tiny.model(kind))
    note = lambda q, *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()) or q  # noqa: E731
    monkeypatch.setattr(attention, "causal_attention", note)
    student(tiny.batch([3]))
    assert allowed == [False, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_named_gpu_becomes_the_current_one(monkeypatch):
    chosen = []
    for name, value in {"is_available": lambda: True, "device_count": lambda: 2, "set_device": chosen.append}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    assert [choose_device("cuda:1")] == chosen == [torch.device("cuda", 1)]


def test_a_mixture_of_experts_gets_its_balancing_loss():
    model = tiny.model("phimoe", num_local_experts=4, router_aux_loss_coef=0.5, router_jitter_noise=0.0).train()
    batch = tiny.batch([9])
    ids = torch.from_numpy(tiny.sentences([9])[0].arrays["input_ids"])[None]
    student = PackedModel(model)
    torch.manual_seed(0)
    losses = distillation_loss(student(batch), batch, LossConfig(kd="none"))
    torch.manual_seed(0)
    output = model(ids[:, :-1], output_router_logits=True)
    plain = F.cross_entropy(output.logits[0], ids[0, 1:]) + 0.5 * output.aux_loss
    assert losses.loss > losses.ce + 0.1
    assert tiny.distance(tiny.gradient(model, losses.loss), tiny.gradient(model, plain)) < 1e-4


def test_experts_multiply_in_autocasts_precision():
    operands = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if "grouped_mm" in str(operator):
                operands.add(arguments[1].dtype)
            return operator(*arguments, **options or {})

    student = PackedModel(tiny.model("phimoe", router_jitter_noise=0.0))
    student.model.set_experts_implementation("grouped_mm")
    with torch.autocast("cpu", torch.bfloat16), Watch():
        hidden = student(tiny.batch([9])).hidden
    assert operands == {torch.bfloat16}
    hidden[..., 0].sum().backward()
    assert student.model.model.layers[0].mlp.experts.down_proj.grad.any()
