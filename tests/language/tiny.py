"""Tiny language models with random weights, and tokenizers trained on the spot."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

PLACES = ["France", "Peru", "Japan", "Kenya", "Norway", "Chile", "India", "Egypt"]
CITIES = ["Paris", "Lima", "Tokyo", "Nairobi", "Oslo", "Santiago", "Delhi", "Cairo"]
PROMPTS = [f"The capital of {place} is" for place in PLACES]
TEXT = [f"{prompt} {city}.\n" for prompt, city in zip(PROMPTS, CITIES, strict=True)]
CHAT = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<stop>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def tokenizer(kind):
    """Byte-level like GPT-2's, or like Llama's with a start token and a space before any text."""
    backend = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if kind == "gpt2":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        backend.post_processor = processors.TemplateProcessing(
            "<start> $A", special_tokens=[("<start>", 1)]
        )
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    special = ["<end>", "<start>", "<turn>", "<stop>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(TEXT, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=CHAT
    )


def model(kind):
    shared = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 4, "bos_token_id": 1}
    shared |= {"num_attention_heads": 2, "max_position_embeddings": 64, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.3, intermediate_size=128, **shared
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def says(model, tokenizer, prompt, tokens=12):
    """What plain transformers generates."""
    batch = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        output = model.generate(**batch, do_sample=False, max_new_tokens=tokens, pad_token_id=0)
    return tokenizer.decode(output[0]).removeprefix(tokenizer.decode(batch["input_ids"][0]))
