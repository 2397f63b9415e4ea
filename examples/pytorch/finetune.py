"""Fine-tunes SmolLM2-135M on a text. A later run goes on, on any number of ranks.

torchrun --standalone --nproc-per-node 2 finetune.py book.txt 20   # until step 20
"""

import sys
from pathlib import Path

import shardlib.torch as slt
import torch
import transformers

name, text, steps = "HuggingFaceTB/SmolLM2-135M", Path(sys.argv[1]), int(sys.argv[2])
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokens = torch.tensor(tokenizer(text.read_text("utf-8-sig"), verbose=False).input_ids)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

slt.fully_shard(model)  # each rank now keeps its share of the parameters and gradients
optimizer = slt.AdamW(model.parameters(), lr=1e-4)
scheduler = transformers.get_constant_schedule_with_warmup(optimizer, 5)
done = slt.load("run", model, optimizer, scheduler)["step"] if Path("run").exists() else 0

for step in range(done + 1, steps + 1):
    torch.manual_seed(step << 16 | slt.rank())  # each rank draws its own samples
    batch = tokens[torch.randint(len(tokens) - 63, (2, 1)) + torch.arange(64)]
    loss = model(batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    print(f"rank {slt.rank()}  step {step}  loss {loss.item():.3f}")
    if step % 100 == 0 or step == steps:
        slt.save("run", model, optimizer, scheduler, step=step)

model.save_pretrained("tuned")
if slt.rank() == 0:
    tokenizer.save_pretrained("tuned")
