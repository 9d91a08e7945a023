"""Pins that are read from a dataset or a mapped file give what pins in memory give."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import pintune as pt
from tests.language import tiny


class Listed(Dataset):
    def __init__(self, items):
        self.items, self.reads = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        self.reads += 1
        return self.items[row]


def mapped(x, folder, mode="r"):
    np.save(folder / "x.npy", x.numpy())
    return np.load(folder / "x.npy", mmap_mode=mode)


@pytest.fixture(autouse=True)
def _nothing_is_small(monkeypatch):
    monkeypatch.setattr("pintune._inputs.readers.COPY_BELOW_BYTES", 0)
    monkeypatch.setattr("pintune._pins.joining.JOIN_BELOW_BYTES", 0)
    monkeypatch.setattr("pintune._inputs.inputs.SCAN_ROWS", 64)


SOURCES = {
    "pairs": lambda x, y, _: pt.Labels(TensorDataset(x, y)),
    "arrays": lambda x, y, _: pt.Labels(Listed(list(zip(x.numpy(), y.tolist(), strict=True)))),
    "inputs alone": lambda x, y, _: pt.Labels(Listed(x), y),
    "memory map": lambda x, y, folder: pt.Labels(mapped(x, folder), y),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_weights_are_those_that_tensors_give(task, source, tmp_path):
    y, twin = task.y.clone(), copy.deepcopy(task.model)
    y[7] = (y[7] + 1) % 4
    pt.tune(twin, task.learn, pt.Labels(task.x, y))
    result = pt.tune(task.model, task.learn, SOURCES[source](task.x, y, tmp_path))
    assert result.skipped == [(0, 7)]
    assert all(map(torch.equal, task.model.parameters(), twin.parameters()))
    pt.save_pins(result.pins, tmp_path / "pins")
    assert torch.equal(pt.load_pins(tmp_path / "pins")[1].x, task.x[torch.arange(200) != 7])


def test_a_fix_finds_its_recorded_twin_in_the_stream(task):
    keep = pt.Labels.record(task.model, Listed(torch.cat([task.x, task.x_new[:1]])))
    assert pt.tune(task.model, task.learn, keep).replaced == [(0, 200)]


def test_pins_are_selected_from_a_stream(task):
    streamed, held = (pt.select_pins(task.model, x, task.y, 9) for x in (Listed(task.x), task.x))
    assert torch.equal(streamed.x, held.x)


def test_rows_that_differ_in_sign_have_other_checksums():
    x = torch.randn(1000, 64).sign()
    assert len(pt.Labels(Listed(x), [0] * 1000)._inputs.checksums().unique()) == 1000


def test_unpadded_texts_are_padded_as_they_are_read():
    import transformers

    config = tiny.model("gpt2").config
    config.pad_token_id = 0
    model = transformers.GPT2ForSequenceClassification(config).eval()
    texts = [torch.randint(1, 300, (3 + row // 10,)).tolist() for row in range(100)]

    def alone():
        return [int(model(torch.tensor([ids])).logits.argmax()) for ids in texts]

    wanted = alone()
    wanted[0] ^= 1
    items = [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "label": label}
        for ids, label in zip(texts, wanted, strict=True)
    ]
    pins = pt.Labels(Listed(items))
    assert pt.tune(model, pins[:1], pins[1:]).kept == 99
    assert alone() == wanted


def test_changes_to_a_copy_on_write_map_are_kept(task, tmp_path):
    x = mapped(task.x, tmp_path, "c")
    x[3] = 5.0
    assert torch.equal(pt.Labels(x, task.y).x[3], torch.full((8,), 5.0))


class Noisy(Listed):
    def __getitem__(self, row):
        return torch.randn(8), 0


def spoilt(row, value):
    return Listed([(value if i == row else torch.ones(8), 0) for i in range(100)])


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (spoilt(70, torch.full((8,), torch.nan)), "NaN or infinity in row 70"),
        (spoilt(70, torch.ones(9)), r"\(9,\) in row 70"),
        (Noisy(range(9)), "augmentation"),
        (Listed([]), "no rows"),
        (Listed(torch.ones(5, 8)), "must be pairs"),
        (Listed([("text", 0)]), "must hold numbers"),
        (DataLoader(spoilt(0, torch.ones(8))), "DataLoader can't"),
        (torch.ones(5, 8), "y is missing"),
    ],
)
def test_bad_sources_are_named(x, words):
    with pytest.raises(ValueError, match=words):
        pt.Labels(x)


def test_a_stream_too_large_to_save_is_refused_unread(task, tmp_path, monkeypatch):
    monkeypatch.setattr("pintune._pins.storage.MOST_STREAMED_BYTES", 100)
    pins = pt.Labels(dataset := Listed(task.x), task.y)
    dataset.reads = 0
    with pytest.raises(ValueError, match="Keep its source"):
        pt.save_pins(pins, tmp_path / "pins")
    assert dataset.reads == 0


MAPPED = """
import sys, numpy as np, torch, pintune as pt
def peak():
    return int(next(l.split()[1] for l in open("/proc/self/status") if l.startswith("VmHWM")))
torch.manual_seed(0)
model = torch.nn.Linear(4096, 3)
x = (torch.arange(4096) < 2048).float()[None]
fix = pt.Labels(x, model(x).argmin(1))
before = peak()
keep = pt.Labels.record(model, np.load(sys.argv[1], mmap_mode="r"))
result = pt.tune(model, fix, keep, metric="euclidean")
print(result.kept, (peak() - before) * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_mapped_file_is_never_all_in_memory(tmp_path):
    file = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (40_000, 4096))
    file[:, 2048:2176] = np.random.default_rng(0).normal(size=(40_000, 128))
    file.flush()
    run = subprocess.run([sys.executable, "-c", MAPPED, file.filename], capture_output=True)
    assert run.returncode == 0, run.stderr
    kept, grown = map(int, run.stdout.split())
    assert kept == 40_000
    assert grown < file.nbytes / 2
