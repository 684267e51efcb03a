"""torchrun --nproc-per-node 2 with_trainer.py [BACKEND [compile]]"""

import sys
import tempfile

import torch
import torch.distributed as dist
from problem import BACKEND, report
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2))
texts = [{"input_ids": row, "labels": row} for row in torch.randint(4, (128, 8))]
folder = tempfile.TemporaryDirectory()

dist.init_process_group(BACKEND)
arguments = TrainingArguments(
    folder.name,
    use_cpu=True,
    num_train_epochs=1,
    learning_rate=0.01,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    torch_compile="compile" in sys.argv,
)
trainer = Trainer(model, arguments, train_dataset=texts)
trainer.train()
report([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
dist.destroy_process_group()
