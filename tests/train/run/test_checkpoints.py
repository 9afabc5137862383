import re
import shutil
from pathlib import Path

import pytest
import torch

from runs import crash_at, metric, run, weights

FOLDER = Path("results/runs/run/checkpoints")


def flip(file, near):
    """Flip the lowest bit of the byte after `near`, or of the last byte."""
    data = bytearray(file.read_bytes())
    data[data.index(near) + len(near) if near else -1] ^= 1
    file.write_bytes(data)


DAMAGES = {
    "a weight": lambda folder: flip(folder / "weights.safetensors", None),
    "a tensor's name": lambda folder: flip(folder / "weights.safetensors", b"transformer."),
    "a moment": lambda folder: flip(folder / "optimizer.safetensors", None),
    "the step": lambda folder: flip(folder / "state.json", b'"step": '),
    "the version": lambda folder: flip(folder / "state.json", b'"format_version": '),
    "the key of the hash": lambda folder: flip(folder / "state.json", b'"se'),
    "a cut file": lambda folder: (folder / "optimizer.safetensors").write_bytes(b"\x08"),
    "a lost file": lambda folder: (folder / "weights.safetensors").unlink(),
    "lost numbers": lambda folder: (folder / "state.json").unlink(),
}


@pytest.fixture
def crashed(caches, monkeypatch):
    """Gives a function that resumes the run, which has checkpoints of steps 2 and 4, and checks its outcome."""

    def crash(**options):
        options |= {"steps": 6, "checkpoint_every": 2, "lr": 1e-2}
        expected = weights(run(caches["sampled"], "unbroken", **options).model)
        crash_at(monkeypatch, 6)
        with pytest.raises(ZeroDivisionError):
            run(caches["sampled"], **options)
        shutil.copytree("results", "crashed")

        def resume():
            assert torch.equal(weights(run(caches["sampled"], **options).model), expected)
            assert metric("run") == metric("unbroken")
            shutil.rmtree("results")
            shutil.copytree("crashed", "results")

        return resume

    return crash


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(crashed, capsys):
    resume = crashed()
    for name, damage in DAMAGES.items():
        damage(FOLDER / "step-000000004")
        resume()
        said = " ".join(capsys.readouterr().err.split())
        assert re.search(r"step-000000004.* is (damaged|gone).* after step 2", said), name


def test_with_no_sound_checkpoint_the_run_starts_again(crashed, capsys):
    resume = crashed()
    for folder in FOLDER.iterdir():
        DAMAGES["a weight"](folder)
    resume()
    assert "Starting again at step 1" in " ".join(capsys.readouterr().err.split())


def test_a_damaged_best_model_is_not_published(crashed, held_out, capsys):
    resume = crashed(validation=held_out, validate_every=4)
    flip(FOLDER / "best-000000004" / "model.safetensors", None)
    resume()
    assert "best-000000004/model.safetensors is damaged" in capsys.readouterr().err
