"""Published models. A test is skipped where its model can't be downloaded."""

import pytest


def download(name):
    from huggingface_hub import snapshot_download

    files = ["*config.json", "model.safetensors", "special_tokens_map.json", "tokenizer*.json"]
    try:
        return snapshot_download(
            name, allow_patterns=[*files, "vocab.*", "merges.txt"], ignore_patterns="*/*"
        )
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error}")
