import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runs import crash_at, metric, run
from teachercache import TeacherCacheError


def test_tensorboard_reads_each_step_once_after_a_resume(caches, held_out, monkeypatch):
    options = {"tracker": "tensorboard", "checkpoint_every": 2, "validation": held_out, "validate_every": 3}
    crash_at(monkeypatch, 4)
    with pytest.raises(ZeroDivisionError):
        run(caches["sampled"], **options)
    run(caches["sampled"], **options)
    events = EventAccumulator("results/runs/run/tensorboard").Reload()
    for name, steps in {"loss": [1, 2, 3, 4], "lr": [1, 2, 3, 4], "val_loss": [3, 4]}.items():
        assert [event.step for event in events.Scalars(name)] == steps
        assert [event.value for event in events.Scalars(name)] == pytest.approx(metric("run", name))


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_service_gets_one_run_across_a_resume_and_cannot_stop_it(caches, monkeypatch, capsys, name):
    client = MagicMock(__spec__=ModuleSpec(name, None))
    client.init().id = client.start_run().info.run_id = "its id"
    client.utils.validation.configure_mock(MAX_PARAM_VAL_LENGTH=6000, MAX_PARAMS_TAGS_PER_BATCH=100)
    monkeypatch.setitem(sys.modules, name, client)
    log = client.init().log if name == "wandb" else client.log_metrics
    start, key = (client.init, "id") if name == "wandb" else (client.start_run, "run_id")
    log.side_effect = [None, None, ConnectionError("no answer")]
    crash_at(monkeypatch, 3)
    with pytest.raises(ZeroDivisionError):
        run(caches["sampled"], tracker=name, checkpoint_every=2)
    assert run(caches["sampled"], tracker=name).steps == 4
    assert [call.kwargs[key] for call in start.call_args_list[-2:]] == [None, "its id"]
    sent = [(call.kwargs["step"], call.args[0]["loss"]) for call in log.call_args_list]
    assert sent == list(enumerate(metric("run")[:3], 1))
    assert "no answer" in capsys.readouterr().err


def test_a_missing_tracker_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(TeacherCacheError, match=r"pip install 'teachercache\[wandb\]'"):
        run("cache", tracker="wandb")
