import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.language import tiny
from tests.tasks.tiny import saved

TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<end>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A random model that says only letters, since a server won't pass on half a character."""
    tokenizer = tiny.tokenizer("gpt2")
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=0, initializer_range=0.08, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    words = (tokenizer.decode([token]).removeprefix(" ") for token in range(len(tokenizer)))
    letters = torch.tensor([word.isascii() and word.isalpha() for word in words])
    model.lm_head.weight.data *= 4 * (letters | (torch.arange(len(letters)) == 0))[:, None]
    return saved(tmp_path_factory.mktemp("llama"), model, tokenizer)


@pytest.fixture(scope="session")
def files(llama, tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server, from llama.cpp")
    from benchmarks.gguf_of import convert

    home = tmp_path_factory.mktemp("with a space")
    return SimpleNamespace(
        q4=convert(llama, home / "Base, Q4.gguf", "Q4_0"), f16=convert(llama, home / "f16.gguf")
    )


@pytest.fixture(autouse=True)
def _brief(monkeypatch, any_perplexity):
    from pintune._language.editors import split

    monkeypatch.setattr(split, "LEAST", split.Effort(4, 512, 64))
    monkeypatch.setattr("pintune._language.editors.reference.MEASURED_TOKENS", 128)
