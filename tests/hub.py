"""Published models. A test is skipped only where the hub can't be reached."""

import pytest


def download(name):
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    files = ["*config.json", "model.safetensors", "special_tokens_map.json", "tokenizer*.json"]
    try:
        return snapshot_download(
            name, allow_patterns=[*files, "vocab.*", "merges.txt"], ignore_patterns="*/*"
        )
    except LocalEntryNotFoundError as error:
        pytest.skip(f"cannot reach the hub for {name}: {error}")
