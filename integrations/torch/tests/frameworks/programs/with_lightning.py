"""Lightning with torchmetrics: fits, validates and saves a checkpoint. AUROC gathers states of unequal lengths."""

import lightning
import torch
from record import record, weights_of
from tiny import CLASSES, classifier, samples
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC


class Classifier(lightning.LightningModule):
    def __init__(self, rank):
        super().__init__()
        self.layers = classifier(rank)
        self.accuracy = MulticlassAccuracy(CLASSES)
        self.auroc = MulticlassAUROC(CLASSES)
        self.losses = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def training_step(self, batch):
        inputs, labels = batch
        loss = cross_entropy(self.layers(inputs), labels)
        self.losses.append(loss.item())
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        inputs, labels = (part[self.global_rank :] for part in batch)
        logits = self.layers(inputs)
        self.accuracy.update(logits, labels)
        self.auroc.update(logits, labels)
        self.log_dict({"accuracy": self.accuracy, "auroc": self.auroc}, batch_size=len(labels))


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_progress_bar=False
)
model = Classifier(trainer.global_rank)
initial = weights_of(model)
trainer.fit(model, DataLoader(samples(64), batch_size=4), DataLoader(samples(24), batch_size=4))
shared = {name: trainer.callback_metrics[name] for name in ("loss", "accuracy", "auroc")}
record("ddp", trainer.global_rank, initial=initial, weights=weights_of(model), shared=shared, own=model.losses)
