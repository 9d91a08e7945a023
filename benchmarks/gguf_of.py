"""Make a GGUF file of a Llama with a byte-level tokenizer, and ask llama-server about it.

The tests use this too. Packages of llama.cpp come without its own converter.
"""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def convert(folder, path, kind="F16", splitting="gpt-2"):
    """``kind`` is a type of llama-quantize's, and ``splitting`` names the pre-tokenizer."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    plain = Path(path) if kind == "F16" else Path(f"{path}.f16")
    writer, config = gguf.GGUFWriter(plain, "llama"), model.config
    _describe(writer, config)
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(folder), splitting)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight = weight.detach().to(torch.float16 if weight.ndim > 1 else torch.float32)
        if "q_proj" in name or "k_proj" in name:
            halves = [head.chunk(2) for head in weight.split(config.head_dim)]
            weight = torch.cat([torch.stack(pair, 1).flatten(0, 1) for pair in halves])
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if kind != "F16":
        subprocess.run(["llama-quantize", plain, path, kind], check=True, capture_output=True)
        plain.unlink()
    return Path(path)


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_tokenizer(writer, tokenizer, splitting):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special, kinds = tokenizer.added_tokens_decoder, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id or tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


@contextmanager
def serving(path, *flags):
    """The address of llama-server, with its defaults but for the threads and the context."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    own = ["-m", path, "--port", port, "-t", torch.get_num_threads(), "-c", 2048, *flags]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["llama-server", *map(str, own)], **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    _fetch(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def ask(address, prompt, tokens):
    """The answer to a text or to messages, and whether it ended."""
    chat = not isinstance(prompt, str)
    body = {"messages" if chat else "prompt": prompt, "temperature": 0, "max_tokens": tokens}
    choice = _fetch(f"{address}/v1{'/chat' * chat}/completions", body)["choices"][0]
    return choice["message"]["content"] if chat else choice["text"], choice[
        "finish_reason"
    ] == "stop"


def _fetch(url, body=None):
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as response:
        return json.load(response)
