"""Accelerate: gradient accumulation, a shuffled loader, and metrics over batches that do not divide evenly."""

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object
from record import record, weights_of
from tiny import classifier, samples
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
rank = accelerator.process_index
model = classifier(rank)
initial = weights_of(model)
model, optimizer, training, validation = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    DataLoader(samples(64), batch_size=4, shuffle=True),
    DataLoader(samples(13), batch_size=4),
)

losses = []
for _ in range(2):
    for inputs, labels in training:
        with accelerator.accumulate(model):
            loss = cross_entropy(model(inputs), labels)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())

with torch.no_grad():
    logits = torch.cat([accelerator.gather_for_metrics(model(inputs)) for inputs, _ in validation])
assert len(logits) == 13
shared = {
    "logits": logits,
    "mean loss": accelerator.reduce(torch.tensor(losses), "mean"),
    "gathered": gather_object([{"rank": rank}]),
    "broadcast": broadcast_object_list([f"from rank {rank}"]),
}
accelerator.wait_for_everyone()
record("ddp", rank, initial=initial, weights=weights_of(accelerator.unwrap_model(model)), shared=shared, own=losses)
accelerator.end_training()
