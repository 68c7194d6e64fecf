"""A Lightning job that knows nothing of gradsight."""

import lightning
import torch
from torch import nn

STEPS, MICRO_BATCHES, CLIP, RATE = 3, 2, 0.01, 0.5


class Classifier(lightning.LightningModule):
    """It has no `forward`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = nn.Sequential(nn.Linear(3, 5), nn.ReLU()), nn.Linear(5, 2)

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.head(self.encoder(x)), y)

    def validation_step(self, batch):
        self.log("val_loss", self.head(self.encoder(batch[0] * 100)).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def batches():
    x = torch.randn(STEPS * MICRO_BATCHES, 4, 3, generator=torch.Generator().manual_seed(1))
    return [(each, (each[:, 0] > 0).long()) for each in x]


def fit(model):
    loader = torch.utils.data.DataLoader(batches(), batch_size=None)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=MICRO_BATCHES,
        gradient_clip_val=CLIP,
        val_check_interval=3,  # so that it also falls within a step
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(model, loader, loader)


if __name__ == "__main__":
    model = Classifier()
    fit(model)
    torch.save(model.state_dict(), "trained.pt")
