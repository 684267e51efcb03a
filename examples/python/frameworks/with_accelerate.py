"""torchrun --nproc-per-node 2 with_accelerate.py [BACKEND]"""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from problem import BACKEND, make_data, make_model, report

model = make_model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(make_data(), batch_size=8)

dist.init_process_group(BACKEND)
accelerator = Accelerator(cpu=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

losses = []
for x, y in loader:
    optimizer.zero_grad()
    accelerator.backward(loss := torch.nn.functional.mse_loss(model(x), y))
    optimizer.step()
    losses.append(accelerator.gather(loss.detach()).mean().item())
report(losses)
accelerator.end_training()
