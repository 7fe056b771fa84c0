"""Trains with an installed package. The checks of the wheel run this outside the checkout."""

import torch

import thalweg

torch.manual_seed(0)
inputs = torch.randn(256, 64)
targets = inputs @ torch.randn(64, 64) / 8
model = torch.nn.Linear(64, 64)
optimizer = thalweg.optim.AdamW(model.parameters(), lr=0.02, max_grad_norm=1.0, state_bits=8)
ema = thalweg.EMA(model, optimizer, decay=0.9)
for _ in range(200):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
with ema.applied():
    loss = torch.nn.functional.mse_loss(model(inputs), targets).item()
assert loss < 1e-3, loss
print(f"trained to a loss of {loss:.1e} with {thalweg.__file__}")
