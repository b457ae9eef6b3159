"""Packed rows for a causal model, against the model run on each sequence alone."""

import collections
import itertools

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import torchrec_io as rio

DOCUMENTS = [np.random.default_rng(i).integers(1, 50, n) for i, n in enumerate([5, 9, 1, 14, 3, 0, 7, 12, 2, 6])]
PROMPTS = [len(ids) // 2 for ids in DOCUMENTS]
ANSWERS = [(np.arange(len(ids)) >= n).astype(np.int64) for ids, n in zip(DOCUMENTS, PROMPTS)]
LABELS = [np.where(answer, ids, -100) for ids, answer in zip(DOCUMENTS, ANSWERS)]


@pytest.fixture
def stored(tmp_path):
    paths = (tmp_path / f"{i}.tfrecord" for i in itertools.count())

    def store(ids=DOCUMENTS, **others):
        with rio.TFRecordWriter(path := next(paths)) as writer:
            writer.write_batch({"ids": ids, **others})
        return rio.TFRecordDataset(path)

    return store


def tiny(family="gpt2", attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    own = {"intermediate_size": 16} if family == "llama" else {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, **own, initializer_range=0.5)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def chunks(sequences, size, eos):
    """The segments of `chunk`, from (tokens, labels) pairs."""
    values = [
        (number, token, label)
        for number, (ids, labels) in enumerate(sequences)
        for token, label in zip([*ids, eos], [*labels, eos if len(ids) and labels[-1] >= 0 else -100])
    ]
    rows = [values[start : start + size] for start in range(0, len(values) - size + 1, size)]
    return [tuple(zip(*own))[1:] for row in rows for _, own in itertools.groupby(row, lambda value: value[0])]


@torch.no_grad()
def assert_same_loss(model, batches, sequences):
    ours = [(model(**batch).loss, (batch["labels"] != -100).sum()) for batch in batches]
    pairs = [
        [torch.tensor(np.array([part])) for part in pair] for pair in sequences if max(pair[1][1:], default=-1) >= 0
    ]
    alone = [(model(ids, labels=labels).loss, (labels[0, 1:] != -100).sum()) for ids, labels in pairs]
    assert sum(count for _, count in ours) == sum(count for _, count in alone) > 0
    torch.testing.assert_close(*(sum(loss * count for loss, count in one) for one in (ours, alone)), rtol=1e-5, atol=0)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_loss_is_that_of_the_separate_sequences(stored, family, attention):
    ones = [np.ones(len(ids), np.int64) for ids in DOCUMENTS]
    ds = stored(attention_mask=ones, token_type_ids=ones, label=np.arange(10), text=["x"] * 10)
    model, whole = tiny(family, attention), list(zip(DOCUMENTS, DOCUMENTS))
    for is_training in (True, False):
        model.train(is_training)
        assert_same_loss(model, ds.shuffle().pack("ids", 16, labels=True).batch(3), whole)
        assert_same_loss(model, ds.chunk("ids", 8, eos=49, labels=True).batch(3), chunks(whole, 8, 49))


def test_the_loss_of_distilgpt2(stored):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be had")
    texts = [
        "The river rose overnight.",
        "She had never seen the sea, and said so.",
        "Yes.",
        "Bread needs time to rise.",
    ]
    documents, eos = tokenizer(texts)["input_ids"], tokenizer.eos_token_id
    ds, whole = stored(documents), list(zip(documents, documents))
    assert_same_loss(model, ds.pack("ids", 16, labels=True).batch(2), whole)
    assert_same_loss(model, ds.chunk("ids", 8, eos, labels=True).batch(4), chunks(whole, 8, eos))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"labels": LABELS}, {}),
        ({"completion_mask": ANSWERS}, {}),
        ({"assistant_masks": ANSWERS}, {}),
        ({"loss_mask": [answer.astype(np.float32) for answer in ANSWERS]}, {}),
        ({"prompt_mask": [1 - answer for answer in ANSWERS]}, {}),
        ({"prompt_length": PROMPTS}, {}),
        ({"answer": ANSWERS, "loss_mask": [0 * answer for answer in ANSWERS]}, {"mask": "answer"}),
    ],
)
def test_a_prompt_does_not_count(stored, columns, options):
    ds, model, masked = stored(**columns), tiny(), list(zip(DOCUMENTS, LABELS))
    for own in (ds, ds.map(lambda record: {name: value.tolist() for name, value in record.items()})):
        assert_same_loss(model, own.pack("ids", 16, labels=True, **options).batch(2), masked)
        assert_same_loss(model, own.chunk("ids", 4, 49, labels=True, **options).batch(2), chunks(masked, 4, 49))


def test_records_without_a_mask_count_whole_and_stored_padding_does_not(stored):
    mixed = rio.mix([stored(completion_mask=ANSWERS), stored()], [1, 1], fill=True)
    both = [*zip(DOCUMENTS, LABELS), *zip(DOCUMENTS, DOCUMENTS)]
    assert_same_loss(tiny(), mixed.pack("ids", 16, labels=True).batch(2), both)
    padded = stored([np.r_[ids, 0, 0] for ids in DOCUMENTS], attention_mask=[np.r_[ids > 0, 0, 0] for ids in DOCUMENTS])
    assert_same_loss(tiny(), padded.pack("ids", 16, labels=True).batch(2), both[10:])


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"train_mask": ANSWERS}, r"mask=\['train_mask'\]"),
        ({"n_prompt_len": PROMPTS}, "name it 'prompt_length'"),
        ({"loss_mask": [answer / 2 for answer in ANSWERS]}, "record 0.*only 0 and 1"),
        ({"completion_mask": [*ANSWERS[:9], ANSWERS[0]]}, "record 9.*each of 6 tokens"),
        ({"attention_mask": ANSWERS}, "without padding"),
        ({"labels": [np.roll(ids, -1) for ids in DOCUMENTS]}, "shifts labels itself"),
    ],
)
def test_a_mask_is_never_guessed(stored, columns, cause):
    with pytest.raises(rio.SchemaError, match=cause):
        list(stored(**columns).chunk("ids", 64, 49, labels=True))


def test_the_bounds_for_flash_attention_are_those_that_transformers_makes(stored):
    (batch,) = stored().chunk("ids", 29, labels=True).batch(2)
    segments = np.split(batch["input_ids"].flatten(), np.flatnonzero(batch["position_ids"] == 0)[1:])
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
        [{"input_ids": s.tolist()} for s in segments]
    )
    assert batch.keys() == {*theirs, "use_cache"}
    for name, value in theirs.items():
        torch.testing.assert_close(batch[name].view(value.shape) if torch.is_tensor(value) else batch[name], value)


def test_a_filler_has_no_label_and_a_loss_of_zero(stored):
    rows = stored().pack("ids", 16, labels=True).batch(1)
    batches = [batch for rank in range(3) for batch in rows.shard(rank, 3, tail="mask")]
    assert len(batches) > len(rows)
    assert_same_loss(tiny(), batches, list(zip(DOCUMENTS, DOCUMENTS)))


def test_a_second_batching_and_a_model_that_would_mix_sequences_are_refused(stored, tmp_path):
    rows = stored().pack("ids", 16, labels=True)
    with pytest.raises(RuntimeError, match=r"batch\(size\)"):
        list(DataLoader(rows, batch_size=2))
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=50, hidden_size=8, n_layer=1, n_head=1))
    for model, dataset, cause in [(bloom, rows, "no position_ids"), (tiny(), stored().pack("ids", 16), "labels=True")]:
        with pytest.raises(ValueError, match=cause):
            rio.huggingface.Trainer(model, arguments, train_dataset=dataset).train()


def test_the_trainer_cuts_no_pass_of_a_mix_short_and_resumes_without_reading_again(stored, tmp_path):
    ds, seen = stored(), []
    rows = rio.mix([ds.slice(0, 3), ds.slice(3)], [1, 1], seed=0, num_records=6).chunk("ids", 4, 49, labels=True)
    rows = rows.batch(1).map(lambda batch: seen.append(batch["input_ids"].tolist()) or batch)
    loader = rio.Loader(rows)
    assert len({len(list(loader)) for _ in range(5)}) > 1
    expected = seen[:24]
    options = {"max_steps": 24, "save_steps": 15, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    for checkpoint, done in ((None, 0), (str(tmp_path / "checkpoint-15"), 15)):
        seen.clear()
        arguments = transformers.TrainingArguments(tmp_path, **options, restore_callback_states_from_checkpoint=True)
        rio.huggingface.Trainer(tiny(), arguments, train_dataset=rows).train(checkpoint)
        assert seen == expected[done:]


@pytest.mark.parametrize("method", ["chunk", "pack"])
def test_a_document_of_many_rows_is_read_once(stored, method):
    documents = [np.arange(n) % 1000 for n in (3, 200_000, 700, 2)]
    ds, calls = stored(documents, number=np.arange(4)), collections.Counter()
    mapped = ds.map(lambda record: calls.update([int(record["number"])]) or record)
    for own in (ds, mapped):
        rows = (own.chunk("ids", 505) if method == "chunk" else own.pack("ids", 505, split=True)).batch(1)
        assert len(rows) > 390
        calls.clear()
        found = collections.defaultdict(list)
        for row in rows:
            for segment, number in enumerate(row["number"][0].tolist(), 1):
                found[number] += row["ids"][row["ids_segment_ids"] == segment].tolist()
        assert sorted(found[1]) == sorted(documents[1].tolist())
    assert calls[1] == 1


def test_converted_rows_keep_the_tokens_labels_and_positions(stored, tmp_path):
    rows = stored().pack("ids", 16, labels=True)
    made = rio.convert.to_tfrecord(rows, tmp_path / "rows.tfrecord")
    again = next(iter(rio.TFRecordDataset(made.paths, made.features).batch(9)))
    batch = next(iter(rows.batch(9)))
    torch.testing.assert_close(again, {name: batch[name] for name in ("input_ids", "labels", "position_ids")})
