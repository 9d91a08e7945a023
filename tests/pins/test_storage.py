import json

import pytest
import torch
from safetensors.torch import save_file

import pintune as pt


@pytest.fixture
def sets():
    x = torch.randn(4, 3)
    return [
        pt.Labels(x, [0, 1, 2, 1], margin=0.5)[1:],
        pt.Labels((x, x.bfloat16()), torch.eye(4), recorded=True),
        pt.Outputs({"ids": torch.arange(4), "on": x > 0}, x.double(), atol=1e-9, recorded=True),
        pt.Outputs(x[:0], x[:0]),
    ]


def test_pins_come_back_whole(sets, tmp_path):
    pt.save_pins(sets, tmp_path / "pins")
    for saved, loaded in zip(sets, pt.load_pins(tmp_path / "pins"), strict=True):
        assert repr(loaded) == repr(saved)
        torch.testing.assert_close((loaded.x, loaded.y), (saved.x, saved.y), rtol=0, atol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["pins"]


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty", "pickle"])
def test_a_damaged_file_is_refused(sets, tmp_path, damage):
    path = tmp_path / "pins"
    pt.save_pins(sets, path)
    data = path.read_bytes()
    if damage == "pickle":
        torch.save(torch.ones(3), path)
    else:
        flipped = data[:-1] + bytes([data[-1] ^ 1])
        path.write_bytes({"truncated": data[:-9], "flipped": flipped, "empty": b""}[damage])
    with pytest.raises(ValueError, match="damaged"):
        pt.load_pins(path)


def test_a_newer_version_or_another_format_is_refused(sets, tmp_path):
    header = json.dumps({"format": "pins", "version": 99})
    save_file({}, tmp_path / "new", {"pintune": header})
    with pytest.raises(ValueError, match="upgrade pintune"):
        pt.load_pins(tmp_path / "new")
    pt.save_pins(sets, tmp_path / "pins")
    with pytest.raises(ValueError, match="it holds pins"):
        pt.Patch.load(tmp_path / "pins")


def test_a_failed_write_leaves_the_old_file(sets, tmp_path, monkeypatch):
    pt.save_pins(sets, tmp_path / "pins")

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        pt.save_pins(sets[0], tmp_path / "pins")
    assert len(pt.load_pins(tmp_path / "pins")) == 4
    assert len(list(tmp_path.iterdir())) == 1
