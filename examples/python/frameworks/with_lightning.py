"""torchrun --nproc-per-node 2 with_lightning.py [BACKEND]"""

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from problem import BACKEND, make_data, make_model, report


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = make_model()
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])
        self.losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


strategy = DDPStrategy(process_group_backend=BACKEND)
trainer = lightning.Trainer(strategy=strategy, devices=2, max_epochs=1, barebones=True)
trainer.fit(module := Regression(), torch.utils.data.DataLoader(make_data(), batch_size=8))
report(module.losses)
