"""Accelerate on the backend: rankmesh run -n 2 with_accelerate.py [BACKEND]"""

import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankmesh.torch  # noqa: F401

# Accelerate keeps a default group that exists already.
dist.init_process_group(sys.argv[1] if sys.argv[1:] else "rankmesh")
accelerator = Accelerator(cpu=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
inputs = torch.randn(256, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 16, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

losses = []
for x, y in loader:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    accelerator.backward(loss)
    optimizer.step()
    losses.append(accelerator.gather(loss.detach()).mean().item())

accelerator.print(f"{accelerator.num_processes} ranks on {dist.get_backend()}, losses {losses}")
accelerator.end_training()
