"""Hugging Face's Trainer: trains a tiny Llama, evaluates it, and saves a checkpoint."""

import os

import torch
from record import record, weights_of
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

rank = int(os.environ["RANK"])
seen = []


def sentences(count):
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in tokens]


def collate(rows):
    seen.extend(row["input_ids"] for row in rows)
    return torch.utils.data.default_collate(rows)


def accuracy(prediction):
    guesses = prediction.predictions.argmax(-1)
    return {"accuracy": (guesses[:, :-1] == prediction.label_ids[:, 1:]).mean(), "sentences": len(guesses)}


# Each rank starts from other weights, so the ranks agree only if rank 0's are broadcast.
torch.manual_seed(rank)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
)
initial = weights_of(model)
arguments = TrainingArguments(
    output_dir="checkpoints",
    use_cpu=True,
    ddp_backend="gloo",
    optim="sgd",
    learning_rate=0.1,
    # Clipping would hide gradients of the wrong scale.
    max_grad_norm=0,
    num_train_epochs=2,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    gradient_accumulation_steps=2,
    logging_steps=1,
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(
    model,
    arguments,
    data_collator=collate,
    train_dataset=sentences(64),
    eval_dataset=sentences(13),
    compute_metrics=accuracy,
)
trainer.train()
metrics = trainer.evaluate()
assert metrics["eval_sentences"] == 13
shared = {name: metrics[name] for name in ("eval_loss", "eval_accuracy")}
shared["losses"] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
record("ddp", rank, initial=initial, weights=weights_of(model), shared=shared, own=seen)
trainer.accelerator.end_training()
