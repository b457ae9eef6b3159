"""What each rank runs under torchrun. It writes the records that it saw, step by step, to `<rank>.json`."""

import itertools
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from support import ROOT, all_ids, ids_of, steps_of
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


def disagreeing(_):
    """Each case's error on this rank, or its warning, or the records that it read."""
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo")
    rank, found = dist.get_rank(), {}
    files = sorted(Path("parts").iterdir())
    ds, mesh = rio.TFRecordDataset(files), init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))

    def outcome(read):
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "rank")
            try:
                result = read()
            except RuntimeError as error:
                result = f"error: {error}"
        dist.barrier()
        return next((f"warning: {w.message}" for w in caught if "joined" in str(w.message)), result)

    def at_epoch(dataset, epoch):
        dataset.set_epoch(epoch)
        return dataset

    ways = {
        "Loader": rio.Loader,
        "in process": lambda batches: DataLoader(batches, None),
        "workers": lambda batches: DataLoader(batches, None, num_workers=2),
    }
    chains = {
        "same": lambda: ds.shuffle(seed=0),
        "seed": lambda: ds.shuffle(seed=rank),
        "dealt": lambda: rio.TFRecordDataset(files[rank::2]).shuffle(),
        "reversed": lambda: rio.TFRecordDataset(files[:: 1 - 2 * rank]),
        "missing": lambda: rio.TFRecordDataset(files[rank:]).shuffle(),
        "epoch": lambda: at_epoch(ds.shuffle(seed=7), rank),
        "endless": lambda: ds.shuffle(seed=rank).repeat(),
        "group": lambda: ds.shuffle(seed=rank).shard(dist.group.WORLD),
        "mesh": lambda: ds.shuffle().shard(mesh["dp"]),
        "explicit": lambda: rio.TFRecordDataset(files[rank::2]).shuffle(seed=rank).shard(0, 1),
        "again": lambda: ds.shuffle(),
    }
    for (way, wrap), (name, chain) in itertools.product(ways.items(), chains.items()):
        size = 25 if way == "in process" else 4
        found[f"{way}/{name}"] = outcome(lambda: all_ids(wrap(chain().batch(size))))  # noqa: B023
    for way, wrap in list(ways.items())[::2]:
        loader = wrap(ds.shuffle().batch(4))
        found[f"{way}/looked"] = outcome(lambda: [rank or list(itertools.islice(loader, 3)), all_ids(loader)][1])  # noqa: B023
        found[f"{way}/slow"] = outcome(lambda: time.sleep(rank) or all_ids(loader))  # noqa: B023
        found[f"{way}/alone"] = outcome(lambda: rank or all_ids(wrap(ds.slice(0, 99).batch(4))))  # noqa: B023
        found[f"{way}/after"] = outcome(lambda: all_ids(loader))  # noqa: B023

    def resumed_after_a_look():
        loader, again, seen = rio.Loader(ds.shuffle().batch(2)), rio.Loader(ds.shuffle().batch(2)), []
        rank or list(itertools.islice(loader, 5))
        for batch in loader:
            seen += ids_of(batch)
            dist.barrier()
            state = [loader.state_dict()]
            break
        dist.broadcast_object_list(state)
        again.load_state_dict(state[0])
        return seen + all_ids(again)

    def in_short_passes():
        loader = rio.Loader(ds.shuffle(seed=rank + 9).batch(2).repeat())
        return [time.sleep(0.2) or all_ids(itertools.islice(loader, 10)) for _ in range(9)]

    found["Loader/resumed"], found["short/seed"] = outcome(resumed_after_a_look), outcome(in_short_passes)
    spawned = DataLoader(ds.shuffle(seed=rank).batch(4), None, num_workers=1, multiprocessing_context="spawn")
    found["spawn/seed"] = outcome(lambda: all_ids(spawned))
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

        def test_step(self, batch):
            self.log("id", batch["id"].float().mean(), sync_dist=True, batch_size=len(batch["id"]))

        def configure_optimizers(self):
            if self.trainer.datamodule:
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.01)

    def trainer(callbacks=(), steps=-1):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        ranks = {"devices": 2, "accelerator": "cpu", "strategy": "ddp"}
        saving = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        return lightning.Trainer(max_epochs=2, max_steps=steps, **quiet, **ranks, **saving)

    def fit(data, callbacks=(), steps=-1, **options):
        module, train = Module(), ds.shuffle().batch(4)
        trainer(callbacks, steps).fit(module, *data(train if steps < 0 else train.repeat(), ds.batch(4)), **options)
        return module.train_model.seen, module.validated[2:]  # The first two are the sanity check.

    found = {}
    for name, data in {
        "DataModule": lambda *parts: [rio.lightning.DataModule(*parts)],
        "Loader": lambda *parts: map(rio.Loader, parts),
    }.items():
        savers = [
            ModelCheckpoint(f"{name}/steps", "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(f"{name}/epochs", "{epoch}", save_top_k=-1),
        ]
        whole, validated = fit(data, savers)
        length = len(whole) // 2
        for path, done in [*((f"steps/step={n}", n) for n in (3, length, length + 2)), ("epochs/epoch=0", length)]:
            assert fit(data, ckpt_path=f"{name}/{path}.ckpt")[0] == whole[done:], path
        assert in_epochs(validated)[0] == in_epochs(validated)[1]
        unbroken = fit(data, [ModelCheckpoint(f"{name}/endless", "{step}", every_n_train_steps=1, save_top_k=-1)], 12)[
            0
        ]
        for done in (1, 9):
            assert fit(data, steps=12, ckpt_path=f"{name}/endless/step={done}.ckpt")[0] == unbroken[done:]
        found.update({name: in_epochs(whole), "validation": in_epochs(validated)[:1]})
    stock = fit(lambda *parts: [DataLoader(part, batch_size=None, num_workers=2) for part in parts])[0]
    for size in (1, 4):
        data = rio.lightning.DataModule(None, test=ds.slice(0, 35).batch(size))
        assert trainer().test(Module(), data, verbose=False) == [{"id": 17}]
    example.main("sentiment")
    return {**found, "DataLoader": in_epochs(stock)}


def refuses(run):
    try:
        run()
    except RuntimeError as error:
        assert "torchrec_io.Loader" in str(error), error
    else:
        raise AssertionError("it ran on a fraction of the data")


def language_models():
    """Against one process without a Trainer: the same gradients and evaluation, and after a resume the same weights."""
    import pretraining
    import transformers

    tokens, rank = rio.TFRecordDataset("tokens"), dist.get_rank()
    config = transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=1, n_positions=32)

    def model(dropout):
        torch.manual_seed(0)
        config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = dropout
        return transformers.GPT2LMHeadModel(config)

    def trainer(rows, folder, dropout=0.0, **options):
        fixed = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
        sizes = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 1}
        arguments = transformers.TrainingArguments(folder, **fixed, **quiet, **sizes, **options)
        return rio.huggingface.Trainer(model(dropout), arguments, train_dataset=rows)

    def separately(own, records):
        losses, count = [], 0
        for record in records:
            ids, mask = torch.tensor(record["ids"])[None], torch.tensor(record["completion_mask"]).bool()[None]
            losses.append(own(ids, labels=ids.masked_fill(~mask, -100), num_items_in_batch=1).loss)
            count += int(mask[0, 1:].sum())
        return sum(losses) / count

    few, plain = tokens.slice(0, 14), model(0.0)
    rows = few.pack("ids", 32, labels=True)
    assert len(rows.shard(0, 1)) == 5  # One rank gets a filler, and all is one step of accumulated gradients.
    ours = trainer(rows.shard(tail="mask").batch(1), "exact", max_steps=1, save_strategy="no")
    loss = separately(plain, few.head(14))
    torch.testing.assert_close(ours.evaluate(rows)["eval_loss"], loss.item(), rtol=1e-5, atol=0)
    ours.train()
    loss.backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    torch.testing.assert_close(ours.model.state_dict(), plain.state_dict())

    parts = [tokens.slice(0, 20), tokens.slice(20)]
    for name, rows in {
        "packed": lambda: tokens.shuffle().pack("ids", 32, labels=True),
        "mixed": lambda: rio.mix(parts, [3, 1], by="ids").chunk("ids", 32, eos=0, labels=True).batch(2),
        "stream": lambda: tokens.stream().chunk("ids", 32, eos=0, labels=True).batch(2),
    }.items():
        unbroken = trainer(rows(), name, 0.1, max_steps=5, save_steps=1)
        unbroken.train()
        dist.barrier()
        for step in (2, 3):
            resumed = trainer(rows(), f"{name}-{rank}", 0.1, max_steps=5, save_strategy="no")
            resumed.train(f"{name}/checkpoint-{step}")
            torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)

    for steps in (2, 3):  # The second run goes on from the first.
        example = pretraining.main("tokenizer", ["web.txt", "books.txt"], steps, width=8)
    assert example.state.global_step == 3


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

    def train(dataset, kind=transformers.Trainer):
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
        kind(model, arguments, data_collator=rio.pad_collate, train_dataset=dataset).train()
        return in_epochs(model.seen)

    found["Trainer"] = train(ds.indexed())
    refuses(lambda: train(ds.shuffle()))
    found["our Trainer"] = train(ds.shuffle(), rio.huggingface.Trainer)
    found["our Trainer, with batches"] = train(ds.shuffle().batch(4), rio.huggingface.Trainer)
    language_models()
    with_trainer.main("sentiment")
    return found


if __name__ == "__main__":
    output = Path(f"{os.environ['RANK']}.json")
    output.write_text(json.dumps(globals()[sys.argv[1]](rio.TFRecordDataset("numbered"))))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
