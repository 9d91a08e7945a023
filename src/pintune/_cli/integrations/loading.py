"""Load a checkpoint of whichever kind."""

from pathlib import Path

import torch

from pintune._cli.formats.foreign import explained
from pintune._cli.integrations.checkpoint import Checkpoint
from pintune._cli.integrations.tables.checkpoint import DESCRIPTION, TableCheckpoint


def load_checkpoint(name: str, device: str = "cpu") -> Checkpoint:
    """``name`` is a folder, or a model on the Hugging Face Hub."""
    with explained(f"--device {device} is not available"):
        torch.zeros(1, device=device).cpu()
    checkpoint: Checkpoint
    if Path(name, DESCRIPTION).is_file():
        checkpoint = TableCheckpoint.load(Path(name))
    else:
        from pintune._cli.integrations.transformers.checkpoint import load_pretrained

        checkpoint = load_pretrained(name)
    checkpoint.module.to(device).eval()
    return checkpoint
