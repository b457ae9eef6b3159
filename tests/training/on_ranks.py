"""What each rank runs under torchrun. It writes the records that it saw, step by step, to `<rank>.json`."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import ROOT, ids_of, steps_of
from torch.utils.data import DataLoader

import torchrec_io as rio

sys.path.insert(0, str(ROOT / "examples"))


def plain(ds):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for name in ("RANK", "WORLD_SIZE"):  # The process group alone must do.
        del os.environ[name]
    found = {}
    for name, options in {
        "in process": {},
        "fork": {"num_workers": 2},
        "spawn": {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    }.items():
        loader = DataLoader(ds.shuffle().batch(4), batch_size=None, **options)
        if rank == 1:
            next(iter(loader))
        found[name] = [[dist.barrier() or ids_of(batch) for batch in loader] for _ in range(2)]
    found["Loader"] = [steps_of(loader) for loader in [rio.Loader(ds.shuffle().batch(4), num_workers=2)] * 2]
    return found


def killed(ds):
    import with_ddp

    step, steps = torch.optim.Adam.step, iter(range(int(sys.argv[3])))

    def step_or_die(self):
        if next(steps, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(self)

    torch.optim.Adam.step = step_or_die
    with_ddp.main("sentiment", sys.argv[2])
    return {}


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, id, x=None, x_length=None):
        self.seen.append(id.tolist())
        return {"loss": (self.weight * id).mean()}


def in_epochs(steps, count=2):
    size = len(steps) // count
    return [steps[start : start + size] for start in range(0, len(steps), size)]


def with_lightning(ds):
    import lightning
    import with_lightning as example
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.train_model, self.validated = Recorder(), []

        def training_step(self, batch):
            return self.train_model(**batch)["loss"]

        def validation_step(self, batch):
            self.validated.append(ids_of(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(wrap=rio.Loader, callbacks=(), steps=-1, **options):
        module = Module()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=2,
            max_steps=steps,
            devices=2,
            accelerator="cpu",
            strategy="ddp",
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        trainer.fit(module, wrap(ds.shuffle().batch(4)), (wrap if steps < 0 else rio.Loader)(ds.batch(4)), **options)
        return module.train_model.seen, module.validated[2:]  # The first two are the sanity check.

    savers = [
        ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint("epochs", "{epoch}", save_top_k=-1),
    ]
    whole, validated = fit(callbacks=savers)
    length = len(whole) // 2
    for path, done in [(f"steps/step={n}.ckpt", n) for n in (3, length, length + 2)] + [
        ("epochs/epoch=0.ckpt", length)
    ]:
        assert fit(ckpt_path=path)[0] == whole[done:], path
    assert in_epochs(validated)[0] == in_epochs(validated)[1]
    stock = fit(lambda batches: DataLoader(batches, batch_size=None, num_workers=2))[0]

    def endless(batches):
        return rio.Loader(batches.repeat())

    unbroken = fit(endless, [ModelCheckpoint("endless", "{step}", every_n_train_steps=1, save_top_k=-1)], 12)[0]
    for done in (1, 9):
        assert fit(endless, steps=12, ckpt_path=f"endless/step={done}.ckpt")[0] == unbroken[done:]
    example.main("sentiment")
    return {"Loader": in_epochs(whole), "DataLoader": in_epochs(stock), "validation": in_epochs(validated)[:1]}


def refuses(run):
    try:
        run()
    except RuntimeError as error:
        assert "torchrec_io.Loader" in str(error), error
    else:
        raise AssertionError("it ran on a fraction of the data")


def with_hugging_face(ds):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    import accelerate
    import transformers
    import with_accelerate
    import with_trainer

    found = {}
    accelerator = accelerate.Accelerator()
    assert accelerator.num_processes == 2
    loader = accelerator.prepare(rio.Loader(ds.shuffle().batch(4), accelerator.device))
    found["Accelerate"] = [steps_of(loader), steps_of(loader)]
    for dispatch in (True, False):
        prepare = accelerate.Accelerator(
            dataloader_config=accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
        ).prepare
        for workers in (0, 1):
            bare = prepare(DataLoader(ds.shuffle(), 5, collate_fn=rio.pad_collate, num_workers=workers))
            refuses(lambda: list(bare))  # noqa: B023
    unsharded = prepare(DataLoader(ds.shuffle().shard(0, 1), 5, collate_fn=rio.pad_collate))
    found["sharded by Accelerate"] = [steps_of(unsharded), steps_of(unsharded)]
    with_accelerate.main("sentiment")

    def train(dataset):
        model = Recorder()
        arguments = transformers.TrainingArguments(
            "out",
            num_train_epochs=2,
            per_device_train_batch_size=5,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, data_collator=rio.pad_collate, train_dataset=dataset).train()
        return in_epochs(model.seen)

    found["Trainer"] = train(ds.indexed())
    refuses(lambda: train(ds.shuffle()))
    with_trainer.main("sentiment")
    return found


if __name__ == "__main__":
    output = Path(f"{os.environ['RANK']}.json")
    output.write_text(json.dumps(globals()[sys.argv[1]](rio.TFRecordDataset("numbered"))))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
