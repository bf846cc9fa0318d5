"""Training loops of the real Lightning and accelerate, which return the batches that they were given.

As a script, it runs them on two processes over gloo on loopback, and writes each rank's batches to the folder given.
"""

import json
import multiprocessing
import os
import sys
from collections import defaultdict
from pathlib import Path

import pytorch_lightning as pl
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DataLoaderConfiguration
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from jupyter_rnnprof import BucketBatchSampler

ROWS = [3 + 7 * row % 58 for row in range(40)]
EPOCHS = 3


def expected(epochs=EPOCHS, **options):
    """Each epoch's batches, from a sampler that no framework has touched."""
    sampler = BucketBatchSampler(ROWS, **options)
    return [sampler.set_epoch(epoch) or list(sampler) for epoch in range(epochs)]


def loader_of(kind=DataLoader, workers=0, loading=None, **options):
    sampler = BucketBatchSampler(ROWS, **options)
    return kind(range(len(ROWS)), batch_sampler=sampler, collate_fn=list, num_workers=workers, **loading or {})


class Learner(pl.LightningModule):
    """Saves a checkpoint after every step and every epoch, if it is given a folder."""

    def __init__(self, loader, folder=None, *, sets_epoch=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.loader, self.folder, self.sets_epoch = loader, folder, sets_epoch
        self.seen, self.validations = defaultdict(list), 0

    def train_dataloader(self):
        if self.sets_epoch:
            self.loader.batch_sampler.set_epoch(self.trainer.current_epoch)
        return self.loader

    def val_dataloader(self):
        return [0]

    def training_step(self, batch, index):
        self.seen[self.current_epoch].append(batch)
        return self.weight * len(batch)

    def validation_step(self, batch, index):
        self.validations += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def fit(self, checkpoint=None, epochs=EPOCHS, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"dirpath": self.folder, "save_top_k": -1, "auto_insert_metric_name": False}
        callbacks = self.folder and [
            pl.callbacks.ModelCheckpoint(filename="step-{step}", every_n_train_steps=5, **saving),
            pl.callbacks.ModelCheckpoint(filename="epoch-{epoch}", **saving),
        ]
        options |= {"callbacks": callbacks, "enable_checkpointing": bool(callbacks), "num_sanity_val_steps": 0}
        pl.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **options).fit(self, ckpt_path=checkpoint)
        return list(self.seen.values())


def accelerated(loader, *, stateful=False):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = DataLoaderConfiguration(use_stateful_dataloader=stateful)
    return Accelerator(cpu=True, dataloader_config=settings).prepare(loader)


def resumed_under_accelerate(workers, stop):
    """Epoch 1 up to batch ``stop``, and from a new loader the rest of it and epoch 2."""
    before, after = (accelerated(loader_of(workers=workers, batch_size=4), stateful=True) for _ in range(2))
    list(before)
    seen = [batch for _, batch in zip(range(stop), before, strict=False)]
    after.load_state_dict(before.state_dict())
    for epoch in (1, 2):
        after.set_epoch(epoch)
        seen += after
    return seen


def on_one_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    loader = accelerated(loader_of(batch_size=4))
    seen = {"accelerate": [list(loader) for _ in range(EPOCHS)], "accelerate resumed": resumed_under_accelerate(0, 2)}
    share = {"batch_size": 2, "rank": rank, "world_size": 2}
    ddp = {"strategy": "ddp", "devices": 2, "plugins": LightningEnvironment(), "use_distributed_sampler": False}
    seen["lightning"] = Learner(loader_of(StatefulDataLoader, **share), folder).fit(**ddp)
    seen["lightning resumed"] = Learner(loader_of(StatefulDataLoader, **share)).fit(folder / "step-15.ckpt", **ddp)
    (folder / f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    # Forked, so that the slow imports are made once.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=on_one_rank, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(120)
        each.kill()
    sys.exit(any(each.exitcode != 0 for each in ranks))
