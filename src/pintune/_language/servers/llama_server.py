"""llama.cpp's server on a GGUF file. It listens on loopback, and only while it is being asked."""

import filecmp
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from pintune._files import FilePath
from pintune._language.prompts import Encoded
from pintune._language.servers import tether
from pintune._language.servers.client import (
    CALL_TOKENS,
    Client,
    Reply,
    Server,
    ServerError,
    request,
)

PROGRAM, HOST = "llama-server", "127.0.0.1"
TIMEOUT = 3600.0  # Seconds, to load a model or to answer. A large one is slow on a CPU.
# Each prompt is read anew, and the reply has the best rivals of each token.
OPTIONS = {"cache_prompt": False, "n_probs": 8}
# As variables, since a build that lacks one of these flags would refuse it.
SETTINGS = {"LLAMA_ARG_CACHE_RAM": "0", "LLAMA_OFFLINE": "1"}


def program() -> str:
    if found := shutil.which(PROGRAM):
        return found
    raise ValueError(
        f"a GGUF file is checked in llama.cpp, and {PROGRAM} is not on the PATH. Install it, as "
        "with conda install -c conda-forge llama.cpp, or brew install llama.cpp"
    )


class LlamaServer(Server):
    def __init__(self, path: Path, home: object = None) -> None:
        super().__init__(PROGRAM)
        self.path, self._home = path, home  # A temporary folder lasts as long as this does.

    def save(self, path: FilePath) -> None:
        """Write the very file that was checked."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.path, path)

    def on_copy(self, path: Path) -> "LlamaServer":
        """If that file has the same bytes, no request needs to be made again."""
        other = LlamaServer(path)
        if filecmp.cmp(self.path, path, shallow=False):
            other._replies = self._replies
        return other

    def ask(self, client: Client, prompt: Encoded, count: int) -> list[Reply]:
        """A chat also after another one, since by default the server reuses their common start.

        The rest then goes through other kernels. The other chat is read anew and is always the
        same, so that no verdict depends on the order of the pins.
        """
        replies = [client.reply(prompt, count)]
        if prompt.chat:
            *earlier, last = prompt.sent
            other = {"messages": [*earlier, {**last, "content": "~"}], "max_tokens": 1}
            client.call(f"{client.root}/chat/completions", {**OPTIONS, **request(prompt), **other})
            replies.append(client.reply(prompt, count, cache_prompt=True))
        return replies

    def tokens(self, prompts: Sequence[Encoded]) -> list[list[int]]:
        """By llama.cpp's own template engine and tokenizer."""
        found = []
        with self.connected(0) as client:
            for prompt in prompts:
                body = request(prompt)
                text = (client.call("/apply-template", body) if prompt.chat else body)["prompt"]
                found.append(client.call("/tokenize", {"content": text, "add_special": True}))
        return [own["tokens"] for own in found]

    @contextmanager
    def connected(self, context: int) -> Iterator[Client]:
        import openai

        with socket.create_server((HOST, 0)) as unused:
            port = unused.getsockname()[1]
        key = secrets.token_hex(16)  # So no other user of the machine can ask it.
        flags = {"--model": self.path.absolute(), "--host": HOST, "--port": port, "--parallel": 1}
        flags |= {"--ctx-size": 2 * (context + CALL_TOKENS), "--threads": torch.get_num_threads()}
        command = [program(), "--jinja", *(str(part) for pair in flags.items() for part in pair)]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(  # At the end, it closes the pipe and waits.
                [sys.executable, "-I", "-S", tether.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=inherited | SETTINGS | {"LLAMA_API_KEY": key},
            ) as process,
            openai.OpenAI(
                base_url=f"http://{HOST}:{port}",
                api_key=key,
                timeout=TIMEOUT,
                max_retries=0,
                http_client=openai.DefaultHttpxClient(trust_env=False),  # With no proxy.
            ) as api,
        ):
            client = Client(PROGRAM, api, OPTIONS)
            if not _comes_up(client, process):
                log.seek(0)
                raise ServerError(f"{PROGRAM} can't load {self.path}: {_cause(log.read())}")
            yield replace(client, root="/v1")


def _comes_up(client: Client, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ServerError):
            return bool(client.call("/health"))
        time.sleep(0.05)
    return False


def _cause(log: bytes) -> str:
    lines = log.decode(errors="replace").splitlines() or ["it gave no reason"]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip()
