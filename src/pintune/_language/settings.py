"""A model's ``generation_config``: each field is honoured, or refused by name."""

import math
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pintune._errors import RowError

# These leave greedy decoding as teacher forcing sees it. Most are for sampling or beams.
HARMLESS = re.compile(
    r"_.*|(pad|bos|eos|decoder_start)_token_id|output_.*|return_dict_in_generate|use_cache"
    r"|transformers_version|max_length|max_new_tokens|forced_eos_token_id|num_return_sequences"
    r"|do_sample|temperature|top_[kph]|min_p|typical_p|(epsilon|eta)_cutoff"
    r"|early_stopping|length_penalty|diversity_penalty|low_memory"
    r"|num_assistant_tokens.*|assistant_(confidence_threshold|lookbehind|ensemble_weight)"
    r"|target_lookbehind|max_matching_ngram_size|compile_config|disable_compile"
)
# These stay on when `generate()` checks a pin.
HONOURED = re.compile(
    r"min_length|min_new_tokens|(encoder_)?(repetition_penalty|no_repeat_ngram_size)|bad_words_ids"
    r"|renormalize_logits|remove_invalid_values|forced_bos_token_id|sequence_bias|guidance_scale"
    r"|exponential_decay_length_penalty|(begin_)?suppress_tokens|watermarking_config"
    r"|cache_(implementation|config)|max_cache_len|prefill_chunk_size"
)
OFF = {"num_beams": 1, "num_beam_groups": 1}  # Any other field is off if it is false.
USUAL_TOKENS = 20  # What transformers generates where nothing sets a limit.
WHERE = "model.generation_config or generation_config.json"


def end_tokens(model: Any) -> list[int]:
    ends = field(model, "eos_token_id")
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def decodes_plainly(model: Any) -> bool:
    """Whether greedy ``generate()`` takes the top logit, with no penalty or ban in between."""
    return hasattr(model, "generation_config") and all(map(HARMLESS.fullmatch, _fields(model)))


def require_checkable(model: Any, *also: str) -> None:
    for name, value in _fields(model).items():
        if not (HARMLESS.fullmatch(name) or HONOURED.fullmatch(name) or name in also):
            raise ValueError(
                f"the model generates with {name}={value!r}, under which pins can't be checked: "
                f"they are for greedy decoding. Remove it from {WHERE}, and serve the model so"
            )
    if prefix := getattr(getattr(model, "config", None), "prefix", None):
        raise ValueError(
            f"the model's config has prefix={prefix!r}, which a pipeline puts before each prompt "
            "and generate() doesn't. Remove it, and start the prompts with it"
        )


def most_tokens(model: Any, prompt: int) -> tuple[str, float]:
    """The field that ends decoding after a prompt of this length, and the tokens it leaves."""
    forced = field(model, "forced_eos_token_id") is not None  # It takes the last place.
    if new := field(model, "max_new_tokens"):
        return "max_new_tokens", new - forced
    return "max_length", (field(model, "max_length") or math.inf) - prompt - forced


def room(model: Any, completions: Tensor) -> str:
    """A clause on the limit that a call needs, if the usual one would cut a completion short."""
    cut = most_tokens(model, 1)[1] == math.inf and (completions[:, USUAL_TOKENS:] >= 0).any()
    return f", with a max_new_tokens above the usual {USUAL_TOKENS}" if cut else ""


def require_room(model: Any, prompts: Sequence[int], completions: Sequence[int]) -> None:
    """Both are numbers of tokens."""
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        name, most = most_tokens(model, prompt)
        if completion > most:
            cause = f"{name}={field(model, name)} cuts the completion short; raise it in {WHERE}"
            raise RowError(row, cause)


def require_stop(model: Any, token: int) -> None:
    if hasattr(model, "generation_config") and token not in end_tokens(model):
        raise ValueError(
            f"the answer is to end with token {token}, but the model would run on past that: its "
            f"eos_token_id is {field(model, 'eos_token_id')}. Add {token} to it, in {WHERE}"
        )


def field(model: Any, name: str) -> Any:
    return getattr(getattr(model, "generation_config", None), name, None)


def _fields(model: Any) -> dict[str, Any]:
    """Those that are switched on. Entries that the class doesn't know are never read by it."""
    if (config := getattr(model, "generation_config", None)) is None:
        return {}
    known = vars(type(config)())
    return {
        name: value
        for name, value in config.to_diff_dict().items()
        if name in known and value not in (None, []) and value != OFF.get(name, False)
    }
