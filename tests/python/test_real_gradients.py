"""8-bit state on the gradients of a real model, which have a steep spectrum, and rows that are rarely hit."""

import collections
import functools
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

from forms import FORMS, parameter, step
from peers import MAIN, PEERS
from thalweg import optim

STEPS, WIDTH, LENGTH, WORDS = 300, 128, 16, 256


@functools.cache
def recorded():
    """Those of a small transformer's embedding and attention, as it learns from Python's manual."""
    torch.manual_seed(0)
    words = topics["specialnames"].split()
    ranks = {word: rank for rank, (word, _) in enumerate(collections.Counter(words).most_common(WORDS))}
    text = torch.tensor([ranks[word] for word in words if word in ranks])
    table, head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
    block = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, dropout=0, batch_first=True)
    optimizer = torch.optim.AdamW(nn.ModuleList([table, block, head]).parameters(), 3e-4)
    mask, grads = nn.Transformer.generate_square_subsequent_mask(LENGTH), []
    for _ in range(STEPS):
        batch = text[torch.randint(len(text) - LENGTH - 1, (2, 1)) + torch.arange(LENGTH + 1)]
        optimizer.zero_grad()
        logits = head(block(table(batch[:, :-1]), mask))
        nn.functional.cross_entropy(logits.mT, batch[:, 1:]).backward()
        optimizer.step()
        grads.append((table.weight.grad, block.self_attn.out_proj.weight.grad))
    return grads


def travel(make):
    """For each tensor, how far the 8-bit run goes along the float32 run's direction."""
    ends = []
    for bits in (8, 32):
        params = [parameter(torch.zeros_like(grad)) for grad in recorded()[0]]
        optimizer = make(params, state_bits=bits, weight_decay=0)
        for grads in recorded():
            step(optimizer, *grads)
        ends.append([param.detach().double() for param in params])
    return [float((narrow * wide).sum() / wide.square().sum()) for narrow, wide in zip(*ends, strict=True)]


MAKERS = {form.name: form.make for form in FORMS} | {
    peer.name: peer.make for peer in PEERS if peer.name in MAIN
}
MAKERS["ademamix"] = optim.AdEMAMix
MAKERS["prodigy"] = functools.partial(optim.Prodigy, growth_rate=1.01)  # These gradients ignore its weights.
MAKERS["muon"] = functools.partial(optim.Muon, ns_dtype="float32")


@pytest.mark.xdist_group("real gradients")
@pytest.mark.parametrize("name", MAKERS)
def test_8_bit_state_keeps_95_percent_of_the_travel(name):
    assert travel(MAKERS[name]) == pytest.approx([1, 1], abs=0.05)
