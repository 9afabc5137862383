import os
import signal
import threading
import time
from collections import Counter
from itertools import count
from pathlib import Path
from uuid import uuid4

import fsspec
import pytest
import torch

import children
import s3
import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, repair_cache, sql
from teachercache.cache.store import remote

pytestmark = pytest.mark.skipif(not s3.MINIO, reason="needs an S3 server: run `make minio`")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.serve(tmp_path_factory.mktemp("minio")) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in proxy.environment().items():
            patch.setenv(name, value)
        store().mkdir("bucket")
        yield proxy


@pytest.fixture
def proxy(server, monkeypatch, small_parts):
    server.reset()
    monkeypatch.setattr(remote, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(remote, "BEAT_SECONDS", 0.05)
    return server


@pytest.fixture
def url():
    return f"s3://bucket/my cache/{uuid4()}"


@pytest.fixture
def config(teacher):
    return CacheConfig(teacher=teacher, limit=40, device="cpu")


@pytest.fixture
def local(corpus, config, proxy):
    return build_cache(corpus, "local", config)


@pytest.fixture
def uploaded(local, url, proxy):
    store().put("local/", url, recursive=True)
    proxy.reset()
    return url


def store():
    return fsspec.filesystem("s3", use_listings_cache=False)


def parts_at(url):
    root = url.removeprefix("s3://") + "/parts/"
    return {name.removeprefix(root): data for name, data in store().cat(store().find(root)).items()}


def epoch(cache):
    batches = list(cache.loader(8))
    return torch.cat([torch.cat([b.top_logprobs.flatten(), b.attention.flatten()]) for b in batches])


def every(number, fault, methods=("GET", "HEAD", "PUT", "DELETE"), only=""):
    counter = count(1)
    return lambda method, path: fault if method in methods and only in path and next(counter) % number == 0 else None


def test_shards_build_into_a_bucket_and_a_student_trains_from_it(tc, corpus, config, local, url):
    assert build_cache(corpus, url, config, "1/2").info()["missing_shards"] == ["0/2"]
    assert build_cache(corpus, url, config, "0/2").info()["complete"]
    assert parts_at(url) == tiny.contents(Path("local/parts"))
    for name, cache in [("here", "local"), ("there", url)]:
        assert tc("train", "--from-cache", cache, "--kd", "both", "--seed", 1, "--name", name).code == 0
    losses = sql("SELECT value FROM metrics WHERE name = 'loss' ORDER BY run, step")["value"].to_pylist()
    assert losses[:2] == losses[2:]


@pytest.mark.parametrize("fault", ["error", "hang-up"])
def test_a_build_outlasts_failing_replies(corpus, config, local, url, proxy, fault):
    proxy.fault = every(7, fault)
    build_cache(corpus, url, config)
    proxy.reset()
    assert parts_at(url) == tiny.contents(Path("local/parts"))


@pytest.mark.parametrize("fault", ["error", "hang-up", "cut", "flip"])
def test_reading_outlasts_failing_replies(local, uploaded, proxy, fault):
    spoiled = Counter()

    def first_and_seldom(method, path):
        spoiled[path] += 1
        return fault if method == "GET" and "?" not in path and spoiled[path] == 1 else None

    proxy.fault = first_and_seldom
    assert torch.equal(epoch(TeacherCache.open(uploaded)), epoch(local))


def test_slow_replies_overlap(local, uploaded, proxy):
    proxy.fault = every(1, "slow")
    assert torch.equal(epoch(TeacherCache.open(uploaded)), epoch(local))
    assert proxy.most_open >= 3


def test_an_outage_is_not_taken_for_damage_or_for_an_empty_bucket(tc, corpus, teacher, uploaded, proxy):
    proxy.fault = every(1, "error")
    for command in (["verify", uploaded], ["build", corpus, "--teacher", teacher, "--out", uploaded]):
        code, _, err = tc("cache", *command)
        assert code == 1
        assert "keeps failing" in err
        assert "run the same command again" in err
    assert "PUT" not in dict(proxy.requests)


def test_a_wrong_bucket_key_or_prefix_is_named(corpus, config, uploaded):
    with pytest.raises(TeacherCacheError, match="Check the bucket's name"):
        build_cache(corpus, "s3://no-such-bucket/cache", config)
    with pytest.raises(TeacherCacheError, match="exists and is not a cache"):
        build_cache(corpus, f"{uploaded}/teacher", config)
    code, log = children.run("cache", "info", uploaded, env={"AWS_SECRET_ACCESS_KEY": "another-dummy"})
    assert code == 1
    assert "your credentials" in log


def test_damage_in_a_bucket_is_repaired_or_mended_by_the_build(corpus, config, uploaded):
    damaged = [f"{uploaded}/parts/0000{number}/tail/c/0/0" for number in (0, 2)]
    store().pipe(damaged[0], b"short")
    store().rm(damaged[1])
    assert list(repair_cache(uploaded)) == damaged
    store().rm(damaged[0])
    build_cache(corpus, uploaded, config)
    assert parts_at(uploaded) == tiny.contents(Path("local/parts"))


def test_a_build_killed_in_an_upload_resumes(corpus, teacher, config, local, url, proxy):
    command = ["cache", "build", corpus, "--out", url, "--teacher", teacher, "--limit", 40, "--device", "cpu"]
    with children.running(*command) as process:
        proxy.fault = lambda _, path: "00001/tail" in path and os.kill(process.pid, signal.SIGKILL)
    proxy.reset()
    assert process.exitcode == -signal.SIGKILL
    assert store().find(f"{url}/parts/00001")
    assert TeacherCache.open(url, allow_incomplete=True).info()["missing_parts"] == [1, 2]
    build_cache(corpus, url, config)
    assert parts_at(url) == tiny.contents(Path("local/parts"))


def test_a_lease_has_one_holder_for_as_long_as_it_lives(url, proxy):
    events = []

    def hold():
        with remote.Remote(url).locked("lock"):
            events.append("in")
            time.sleep(1.5 * remote.DEAD_BEATS * remote.BEAT_SECONDS)
            events.append("out")

    threads = [threading.Thread(target=hold) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert events == ["in", "out"] * 2
    assert not store().find(url)


def test_a_holder_that_fell_silent_may_not_write_again(url, proxy):
    silent = remote.Lease(remote.Remote(url), "lock")
    with remote.Remote(url).locked("lock"), pytest.raises(TeacherCacheError, match="took over"):
        silent.renew()


def test_a_local_copy_saves_requests_keeps_its_bound_and_heals(local, uploaded, proxy):
    def requests(folder, gigabytes):
        proxy.reset()
        assert torch.equal(epoch(TeacherCache.open(uploaded, local_copy=folder, local_copy_gb=gigabytes)), epoch(local))
        return sum("/c/" in path for _, path in proxy.requests)

    assert requests("all", 1) > 0
    assert requests("all", 1) == 0
    next(Path("all").glob("*/??/*")).write_bytes(b"torn")
    assert requests("all", 1) > 0
    assert requests("all", 1) == 0
    assert requests("some", 1e-4) > requests("some", 1e-4) > 0
    assert 0 < sum(path.stat().st_size for path in Path("some").glob("*/??/*")) <= 100_000
