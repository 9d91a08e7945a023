"""``fix``, then a fresh pipeline, on tiny random models of many architectures.

``python -m tests.runtimes.architectures`` runs them all, and prints the table of docs/promise.md.
"""

import contextlib
import copy
import io
import random
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from pintune._cli.main import main
from tests.kit import WORDS, write

WINDOW = 8
LENGTHS = (2, 3, 5, 6, 7, 9, 12, 17, 26, 37)  # In words, on both sides of every window.
VOCABULARY = 120
SPECIAL = {"bos": 0, "pad": 1, "eos": 2, "unk": 3}
SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "true_hidden_size intra_bottleneck_size pooler_hidden_size input_embedding_size "
    "output_embedding_size lru_width attention_hidden_size",
    64: "intermediate_size hidden_dim d_ff d_inner n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim "
    "dff moe_intermediate_size shared_expert_intermediate_size feed_forward_size "
    "max_position_embeddings n_positions",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers n_head n_heads "
    "num_decoder_layers num_attention_heads num_key_value_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok",
    16: "head_dim d_kv d_head",
    4: "num_experts num_local_experts",
    WINDOW: "sliding_window attention_window window_size local_attention rotary_dim "
    "attention_chunk_size attention_window_size",
}
LONG_ROPE = {
    "original_max_position_embeddings": WINDOW,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [6.0] * 8,
        "original_max_position_embeddings": WINDOW,
    },
}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}}
OWN = {
    "big_bird": {"block_size": 2, "num_random_blocks": 1},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelBaseModel"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "llama": DYNAMIC_ROPE,
    "phi3": LONG_ROPE,
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
    "codegen": {"n_head": 4},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "squeezebert": {"q_groups": 1, "k_groups": 1, "v_groups": 1},
}
CLASSIFIERS = """albert bart bert big_bird camembert convbert data2vec-text deberta deberta-v2
distilbert electra ernie esm fnet funnel gemma2 gpt2 gpt_neo llama longformer mistral mobilebert
modernbert mpnet nystromformer opt phi3 qwen2 rembert roberta roformer squeezebert t5 xlm
xlm-roberta xlnet""".split()  # noqa: SIM905
GENERATORS = """bart biogpt bloom codegen cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode
gpt_neo gpt_neox gptj granite llama mamba mistral mixtral mpt olmo olmo2 opt phi phi3 qwen2 qwen3
qwen3_moe stablelm starcoder2 xglm""".split()  # noqa: SIM905
AUTO = {
    "text-classification": transformers.AutoModelForSequenceClassification,
    "text-generation": transformers.AutoModelForCausalLM,
}
CASES = [("text-classification", kind) for kind in CLASSIFIERS]
CASES += [("text-generation", kind) for kind in GENERATORS]


def tokenizer(ends=True, **options):
    """Byte-level, since some model types insist on their own class of tokenizer."""
    names = {f"{role}_token": f"<{role}>" for role in SPECIAL}
    merges = [*map(tuple, WORDS), *(("Ġ", word) for word in WORDS)]
    pieces = [*names.values(), *sorted(set("Ġ".join(WORDS))), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        "<bos> $A" + " <eos>" * ends, special_tokens=[("<bos>", 0), ("<eos>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names, **options)


def tiny(task, kind, seed=0, **settings):
    usual = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in usual}
    wide = {name: 0.2 for name in ("initializer_range", "init_std") if name in usual}
    tokens = {f"{role}_token_id": i for role, i in SPECIAL.items() if role != "unk"}
    if task == "text-classification":
        sizes |= {"num_labels": 3, "decoder_start_token_id": 1}
    given = {"vocab_size": VOCABULARY} | sizes | wide | tokens | OWN.get(kind, {}) | settings
    torch.manual_seed(seed)
    return AUTO[task].from_config(transformers.AutoConfig.for_model(kind, **given)).eval()


def texts(seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=length)) for length in LENGTHS]


def served(task, folder, inputs):
    """Each input alone, through a pipeline whose model has seen no other."""
    pipe = transformers.pipeline(task, str(folder), device="cpu")
    fresh, answers = pipe.model, []
    for text in inputs:
        pipe.model = copy.deepcopy(fresh)
        if task == "text-classification":
            answers.append(pipe(text)[0]["label"])
        else:
            said = pipe(text, do_sample=False, max_new_tokens=4, return_full_text=False)
            answers.append(said[0]["generated_text"].strip())
    return answers


def trial(task, kind, home, seed=0):
    """``None`` if every pin is right when served, or else the refusal. A wrong verdict raises."""
    base, out, generates = home / "base", home / "fixed", task == "text-generation"
    tiny(task, kind, seed).save_pretrained(base)
    tokenizer(not generates).save_pretrained(base)
    new, old = texts(2 * seed)[::3], texts(2 * seed + 1)
    before = served(task, base, new + old)
    if generates:
        wanted = [f" {word} {word}" for word in random.Random(seed).sample(WORDS, len(new))]
        files = ("prompt,completion", zip(new, wanted, strict=True)), ("prompt", zip(old))
    else:
        wanted = [f"LABEL_{(int(label[-1]) + 1) % 3}" for label in before[: len(new)]]
        rows = list(zip(new + old, wanted + before[len(new) :], strict=True))
        files = ("text,label", rows[: len(new)]), ("text,label", rows[len(new) :])
    learn, keep = (write(home / f"{i}.csv", *file) for i, file in enumerate(files))
    words = ["fix", base, "--learn", learn, "--keep", keep, "--out", out]
    # A tiny random model has no ordinary text to spare.
    words += ["--tokens", 4, "--max-perplexity-rise", 1000] if generates else ["--no-vary"]
    said, remarks = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(remarks):
        code = main(list(map(str, words)))
    if code:
        assert not out.exists()
        return remarks.getvalue().rpartition("pintune: ")[2].strip()
    assert f"All {len(new + old)} pins hold" in said.getvalue(), said.getvalue()
    after = served(task, out, new + old)
    assert all(map(str.startswith, after, map(str.strip, wanted))), (after, wanted)
    assert after[len(new) :] == before[len(new) :], (after, before)
    return None


def table(cases):
    supported, refused = {task: [] for task in AUTO}, []
    for task, kind in cases:
        with tempfile.TemporaryDirectory() as home:
            refusal = trial(task, kind, Path(home))
        print(task, kind, refusal or "holds", file=sys.stderr)
        if refusal:
            refused.append(f"| {task} | refused | `{kind}`: {refusal.splitlines()[0][:150]} |")
        else:
            supported[task].append(f"`{kind}`")
    print("| pipeline | outcome | model types |\n| --- | --- | --- |")
    for task, kinds in supported.items():
        print(f"| {task} | every pin right, in {len(kinds)} | {', '.join(kinds)} |")
    print(*refused, sep="\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    table([case for case in CASES if case[1] in sys.argv[1:] or not sys.argv[1:]])
