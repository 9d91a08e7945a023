"""What a model's files say about it, before its weights are read. Tasks choose by this.

A table model must load without transformers, so that is imported only when it is needed.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from pintune._errors import explained

ADAPTER = "adapter_config.json"
MODULES = "modules.json"  # Of sentence-transformers.
MARKS = ("config.json", ADAPTER, MODULES)  # A model has one of these.
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class Checkpoint:
    """``name`` stands for a folder or, failing that, for a repository on the Hub."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def adapter(self) -> dict[str, Any]:
        """A PEFT adapter's settings; empty for a whole model."""
        _check_name(self.name)
        with self.loading():
            path = optional_file(self.name, ADAPTER)
            settings = json.loads(path.read_bytes()) if path else {}
            if settings.get("megatron_config"):
                raise ValueError("its megatron_config would import a module that it names")
            return settings

    @property
    def base(self) -> str:
        return self.adapter.get("base_model_name_or_path", self.name)

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        base = self.base
        with self.loading():
            own = base == self.name or optional_file(self.name, "config.json")
            source, revision = (self.name, None) if own else (base, self.adapter.get("revision"))
            config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
            _require_no_kernels(config)
            return config

    def declares(self, mapping: Mapping[str, Any], *hints: str) -> bool:
        """Whether its architecture is in one of transformers' ``MODEL_FOR_…_MAPPING_NAMES``.

        A name that transformers lacks, such as a user's subclass, counts if a hint is in it.
        """
        import transformers

        declared = set(self.config.architectures or ())
        known = {n for v in mapping.values() for n in ([v] if isinstance(v, str) else v)}
        foreign = declared - set(vars(transformers)["__all__"])
        return bool(declared & known) or any(hint in name for name in foreign for hint in hints)

    def is_for(self, purpose: str, mapping: Mapping[str, Any], *hints: str) -> bool:
        """Like ``declares``. An adapter's base has another head, so its ``task_type`` decides."""
        given = self.adapter.get("task_type")
        return given == purpose if given else self.declares(mapping, *hints)

    def load(self, loader: Any, file: str) -> Any:
        """The tokenizer or processor that ``file`` describes. An adapter's may be its base's."""
        own = optional_file(self.name, file)
        source, revision = (self.name, None) if own else (self.base, self.adapter.get("revision"))
        return loader.from_pretrained(source, revision=revision, trust_remote_code=False)

    def loading(self) -> AbstractContextManager[None]:
        place = "" if Path(self.name).is_dir() else " from the Hub (no folder has that name)"
        return explained(f"cannot load the model {self.name}{place}")


@contextmanager
def without_bars() -> Iterator[None]:
    """transformers shows one for each load and save, also where there is no terminal."""
    from transformers import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _require_no_kernels(config: Any) -> None:
    """transformers takes an implementation with a slash in its name from the Hub, and runs it."""
    for key in ("_attn_implementation", "_experts_implementation"):
        if "/" in str(name := getattr(config, key, None)):
            raise ValueError(f"its config names code on the Hub, {name}; remove {key[1:]} from it")
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            _require_no_kernels(part)


def _check_name(name: str) -> None:
    """Refuse what cannot be a model, without asking the Hub."""
    path = Path(name)
    if path.is_file():
        raise ValueError(f"{name} is a file; a model is a folder, or a name on the Hub")
    if path.is_dir():
        if not any((path / file).is_file() for file in MARKS):
            raise ValueError(f"{name} is not a model: it has no config.json")
    elif not _HUB_NAME.fullmatch(name):
        raise ValueError(f"{name}: no such folder")


def is_on_hub(name: str) -> bool:
    return not Path(name).exists() and bool(_HUB_NAME.fullmatch(name))


def optional_file(name: str, file: str) -> Path | None:
    if not is_on_hub(name):
        return Path(name, file) if Path(name, file).is_file() else None
    from transformers.utils import cached_file

    found = cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None
