"""Lightning on the backend: rankmesh run -n 2 with_lightning.py [BACKEND]"""

import os
import sys

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankmesh.torch  # noqa: F401


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        loss = nn.functional.mse_loss(self.layers(x), y)
        self.losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.05)


lightning.seed_everything(0)
model, inputs = Regression(), torch.randn(256, 8)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    strategy=DDPStrategy(process_group_backend=sys.argv[1] if sys.argv[1:] else "rankmesh"),
    max_epochs=1,
    barebones=True,
)
trainer.fit(model, DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 16))

trainer.print(f"{trainer.world_size} ranks on {dist.get_backend()}, losses {model.losses}")
