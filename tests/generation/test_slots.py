import numpy as np
import pytest
import torch

import tiny
from teachercache import PackedModel
from teachercache.generation import slots
from teachercache.model.attention import Pass
from teachercache.model.cpu import pages
from teachercache.model.layouts import Layout
from teachercache.model.prefixes import Prefix

OPENING = list(range(10, 21))


def last_state(model, ids):
    layout = Layout(np.array([len(ids)]), torch.device("cpu"))
    return model.run(torch.tensor(ids), torch.arange(len(ids)), Pass(layout))[-1]


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("page", [None, 1, 4, 64])
@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma2"])
@torch.no_grad()
def test_sequences_that_start_and_end_in_any_order_get_the_states_of_a_whole_pass(kind, page, shares, monkeypatch):
    monkeypatch.setattr(slots, "tricks_enabled", lambda: bool(page))  # or else a GPU's rectangles
    monkeypatch.setattr(slots, "WIDTH_STEP", 1)
    monkeypatch.setattr(pages, "PAGE", page)
    monkeypatch.setattr(pages, "GROWTH", 1)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, *size, **given: x.new_full(size, torch.nan, **given))
    model = PackedModel(tiny.model(kind).eval())
    store = slots.Slots(model, Prefix(model, OPENING) if shares else None)
    random = np.random.default_rng(page or 0)
    running = []
    for _ in range(14):
        tokens = random.integers(30, 60, len(running)).tolist()
        prompts = [
            OPENING[: random.integers(14)] + random.integers(30, 60, random.integers(1, 9)).tolist()
            for _ in range(random.integers(not running, 3))
        ]
        running = [[*ids, token] for ids, token in zip(running, tokens, strict=True)] + prompts
        expected = torch.stack([last_state(model, ids) for ids in running])
        torch.testing.assert_close(store.advance(tokens, prompts), expected, atol=1e-4, rtol=1e-4)
        for slot in np.flatnonzero(random.random(len(running)) < 0.25)[::-1].tolist():
            store.free(slot)
            running[slot] = running[-1]
            running.pop()


@torch.no_grad()
def test_pages_are_shared_with_the_prefix_and_used_again(monkeypatch):
    monkeypatch.setattr(pages, "PAGE", 4)
    model = PackedModel(tiny.model("llama").eval())
    store = slots.Slots(model, Prefix(model, OPENING))
    for _ in range(5):
        store.advance([], [[*OPENING, 40], [*OPENING, 41, 42]])
        store.free(0)
        store.free(0)
    assert store._store._used == 3 + 1 + 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pages_in_16_bits_lose_nothing_of_large_scores(dtype):
    torch.manual_seed(0)
    query, key, value = (torch.randn(n, heads, 16).to(dtype) for n, heads in [(1, 4), (130, 2), (130, 2)])
    query[..., 0] = key[..., 0] = 40
    layer = torch.nn.Identity()
    store = pages.Pages(None)
    for running, positions in enumerate([np.arange(129), np.array([129])]):
        store.prepare(running, np.zeros_like(positions), positions, np.array([0]))
        store.write(layer, key[positions], value[positions])
    rows = (x.double().transpose(0, 1) for x in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*rows, scale=0.25, enable_gqa=True).transpose(0, 1)
    assert tiny.distance(store.attend(layer, query, 0.25, None, None).double(), expected) < 0.01
