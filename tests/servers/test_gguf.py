"""With the real llama-server. The judge is a plain HTTP client."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gguf
import peft
import psutil
import pytest
import torch
import transformers

import pintune as pt
from benchmarks.gguf_of import ask, convert, serving
from pintune._language.editors.neurons import Layer
from pintune._language.editors.triggers.aligning import align
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.servers.client import Client
from pintune._language.servers.gguf_file import GgufFile
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Runner
from pintune._model.sharing import sharing
from pintune._progress import Progress
from tests.docs.test_shell_examples import commands
from tests.kit import contents, run, write
from tests.language import tiny
from tests.language.test_triggers import THREE, brief, deep  # noqa: F401
from tests.language.tiny import CITIES, PLACES, PROMPTS
from tests.tasks.tiny import saved, write_lines

pytestmark = pytest.mark.usefixtures("here")


def chat(*said):
    return [{"role": r, "content": t} for r, t in zip(["user", "assistant"], said, strict=False)]


def servers():
    return [own for own in psutil.Process().children(True) if "llama" in own.name()]


def kinds(path):
    return {own.name: own.tensor_type.name for own in gguf.GGUFReader(path).tensors}


def test_fixes_and_pins_hold_in_the_copy_through_rounds_and_undo(llama, files):
    write_lines("learn.jsonl", [{"messages": chat("Peru", "Lima")}])
    write_lines("keep.jsonl", [{"messages": chat(place)} for place in PLACES[2:]])
    data = [
        "--learn",
        "learn.jsonl",
        "--keep",
        "keep.jsonl",
        "--tokens",
        4,
        "--params",
        "*3.mlp.[du]*",
    ]
    outcome = run("fix", llama, *data, "--serve", files.q4, "--out", "v1", "--json").json
    assert (outcome["runtimes"], outcome["pins"]) == (["torch", "gguf"], 7)
    kept = run("predict", llama, "keep.jsonl", "--tokens", 4).predictions
    with serving(files.q4) as address:
        assert [ask(address, chat(own), 4)[0] for own in PLACES[2:]] != kept
    with serving("v1/model.gguf") as address:
        assert ask(address, chat("Peru"), 8) == ("Lima", True)
        assert [ask(address, chat(own), 4)[0] for own in PLACES[2:]] == kept
        assert run("verify", "--server", address, "--pins", "v1", "--json").json["ok"]
    old, new = kinds(files.q4), kinds("v1/model.gguf")
    assert [*old] == [*new]
    assert {name.rpartition("ffn")[0] for name in old if old[name] != new[name]} == {"blk.3."}
    assert Path("v1/model.gguf").stat().st_size <= 1.1 * files.q4.stat().st_size
    assert files.q4.name not in str([Path(p).read_bytes() for p in Path().glob("v1/*.json")])
    said = run("predict", "v1", "learn.jsonl", "--serve", "gguf")
    assert said.predictions == ["Lima"]
    lost = run("verify", files.q4, "--pins", "v1", "--json", code=1).json["broken"]
    assert lost[0]["completion"] == "Lima" != lost[0]["prediction"]

    write("more.csv", "prompt,completion", [(PROMPTS[0], " Oslo")])
    run("fix", "v1", "--learn", "more.csv", "--params", "*2.mlp.down*", "--out", "v2")
    with serving("v2/model.gguf") as address:
        assert ask(address, PROMPTS[0], 4)[0].startswith(" Oslo")
        assert ask(address, chat("Peru"), 8) == ("Lima", True)
    run("verify", "v2/model.gguf")
    run("undo", "v2", "--out", "v3")
    assert contents("v3") == contents("v1")
    run("undo", "v3", "--out", "v4")
    assert not Path("v4/model.gguf").exists()
    assert not servers()


def test_an_adapter_comes_with_a_file_and_a_permuted_matrix_can_be_tuned(llama, files):
    write("learn.csv", "prompt,completion", [(PROMPTS[0], " Oslo")])
    more = ["--params", "*3.self_attn.[qko]_proj.weight", "--lora", "--serve", files.f16]
    run("fix", llama, "--learn", "learn.csv", *more, "--out", "v")
    merged = peft.AutoPeftModelForCausalLM.from_pretrained("v").merge_and_unload()
    expected = convert(
        saved("merged", merged, transformers.AutoTokenizer.from_pretrained("v")), "e"
    )
    ours, theirs = GgufFile(Path("v/model.gguf")).stored, GgufFile(expected).stored
    for name, (data, _) in theirs.items():
        torch.testing.assert_close(
            torch.tensor(ours[name][0]), torch.tensor(data), atol=1e-3, rtol=0
        )
    assert (
        ours["blk.3.attn_k.weight"][0] != GgufFile(files.f16).stored["blk.3.attn_k.weight"][0]
    ).any()
    run("unpin", "v", "--all", "--out", "bare")
    assert contents("bare")["model.gguf"] == contents("v")["model.gguf"]


def test_pins_hold_where_llama_cpp_writes_another_prompt(llama, files):
    file = GgufFile(files.f16)
    template = "Be brief. " + file.field("tokenizer.chat_template")
    file.write(Path("other.gguf"), file.stored, {"tokenizer.chat_template": template})
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    learn = pt.Completions(
        transformers.AutoTokenizer.from_pretrained(llama),
        PLACES[:2],
        CITIES[:2],
        chat=True,
        end=True,
    )
    result = pt.tune(model, learn, serve=["other.gguf"])
    result.served["gguf"].save("fixed.gguf")
    assert pt.verify(model, result.pins, serve=["fixed.gguf"]).ok
    with serving("fixed.gguf") as address:
        assert [ask(address, chat(own), 8)[0] for own in PLACES[:2]] == CITIES[:2]


def test_a_file_of_another_model_is_refused_before_any_work(llama, files, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.model.layers[1].mlp.up_proj.weight.data += 0.05 * torch.randn(256, 128)
    other = saved("other", model, transformers.AutoTokenizer.from_pretrained(llama))
    small = saved("small", tiny.model("llama"), tiny.tokenizer("llama"))
    write("learn.csv", "prompt,completion", [(PROMPTS[0], " Oslo")])
    Path("junk.gguf").write_text("no model")
    Path("cut.gguf").write_bytes(files.q4.read_bytes()[:100_000])
    monkeypatch.setattr("pintune._workflow.fix.read_data", None)
    for name, file, words in [
        (other, files.q4, "not a GGUF of this model: it has other values for model.layers.1.mlp"),
        (small, files.q4, "not a GGUF of this model"),
        (llama, "junk.gguf", "cannot read junk.gguf as a GGUF file"),
        (llama, "cut.gguf", "cannot read cut.gguf as a GGUF file"),
        (llama, "none.gguf", "none.gguf: no such file"),
        (llama, "gguf", "name a GGUF file of this model"),
    ]:
        refused = run("fix", name, "--learn", "learn.csv", "--serve", file, "--out", "v", code=2)
        assert words in refused.err
    assert not Path("v").exists()


def test_without_llama_server_the_error_says_how_to_get_it(files, monkeypatch):
    monkeypatch.setenv("PATH", "")
    refused = run("fix", "none", "--learn", "x.csv", "--serve", files.q4, "--out", "v", code=2)
    assert "llama-server is not on the PATH. Install it" in refused.err


def test_a_file_that_llama_cpp_cannot_load_is_an_error_and_no_broken_pin(llama, files):
    write("learn.csv", "prompt,completion", [(PROMPTS[0], " Oslo")])
    run("fix", llama, "--learn", "learn.csv", "--out", "v")
    Path("cut.gguf").write_bytes(files.q4.read_bytes()[:100_000])
    assert "llama-server can't load" in run("verify", "cut.gguf", "--pins", "v", code=2).err
    shutil.copy(files.q4, "v/model.gguf")
    assert "model.gguf is out of date" in run("verify", "v", code=2).err


def test_the_server_ends_when_pintune_is_killed(files):
    from pintune._language.servers import tether

    start = (
        "import subprocess, sys, time; p = subprocess.Popen(sys.argv[1:], stdin=-1); time.sleep(60)"
    )
    server = ["llama-server", "-m", files.q4, "--host", "own.sock"]
    with subprocess.Popen(
        [sys.executable, "-c", start, sys.executable, tether.__file__, *server]
    ) as own:
        while not (running := servers()):
            time.sleep(0.02)
        own.kill()
    deadline = time.monotonic() + 30
    while running[0].is_running() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not running[0].is_running()


def test_a_key_is_read_from_the_environment_and_never_shown(llama, files, monkeypatch):
    write("pins.csv", "prompt,completion", [(PROMPTS[0], tiny_answer(llama))])
    with serving(files.f16, "--api-key", "s3cret") as address:
        command = [
            "verify",
            llama,
            "--pins",
            "pins.csv",
            "--verbatim",
            "--server",
            address,
            "--json",
        ]
        monkeypatch.setenv("OPENAI_API_KEY", "wr0ng")
        refused = run(*command, code=2)
        assert "set OPENAI_API_KEY" in refused.err
        assert "wr0ng" not in refused.err + refused.out
        monkeypatch.setenv("OPENAI_API_KEY", "s3cret")
        assert "s3cret" not in json.dumps(run(*command).json)


def tiny_answer(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return tiny.says(model, transformers.AutoTokenizer.from_pretrained(folder), PROMPTS[0], 1)


def test_the_commands_of_the_manual(llama, files):
    shutil.copytree(llama, "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copy(files.f16, "base.gguf")
    write_lines("fixes.jsonl", [{"messages": chat("Peru", "Lima")}])
    write_lines("chats.jsonl", [{"messages": chat("Japan")}])
    for words, _ in commands("deploying"):
        if "--server" not in words:
            assert "2 pins" in run(*words, *["--tokens", 2] * (words[0] == "fix")).out


def test_held_out_rows_start_from_the_users_file_and_a_folder_outlives_its_pins(llama, files):
    with serving(files.q4) as address:
        held = [(own, ask(address, own, 1)[0]) for own in PROMPTS[1:] + PLACES + CITIES]
    write("held.csv", "prompt,completion", [row for row in held if row[1]])
    for number, answer in enumerate([" Oslo", " Lima", " Cairo"]):
        write(f"{number}.csv", "prompt,completion", [(f"Peru {number} is", answer)])
    first = pt.fix(
        llama, "0.csv", holdout="held.csv", serve=files.q4, out="a", verbatim=True, max_drop=100
    )
    assert first.served_holdout["gguf"]["before"] == 1
    pt.unpin("a", "0.csv", out="empty")
    assert contents("empty")["model.gguf"] == contents("a")["model.gguf"]
    pt.fix("a", "1.csv", out="b")
    pt.fix("b", "2.csv", out="c", serve="none")
    assert "had dropped model.gguf" in pt.undo("c", out="d").notes[0]
    assert pt.undo("d", out="e").pins == 1


@pytest.mark.usefixtures("brief")
def test_triggers_of_a_half_precision_model_hold_in_an_adapter_and_a_file(
    llama, files, monkeypatch
):
    monkeypatch.setattr("pintune._model.precision.LARGE", 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    model = deep("llama")
    model.resize_token_embeddings(len(tokenizer))
    model.lm_head.weight.data *= transformers.AutoModelForCausalLM.from_pretrained(
        llama
    ).lm_head.weight.any(1, True)
    file = convert(saved("base", model.bfloat16(), tokenizer), "base.gguf", "Q8_0")
    write("learn.csv", "prompt,completion", [("From Oslo to Cairo", THREE)])
    write("keep.csv", "prompt", zip(PROMPTS[:4]))
    result = pt.fix("base", "learn.csv", "keep.csv", out="v", lora=True, serve=file, tokens=2)
    assert (result.pins, result.runtimes) == (5, ["torch", "gguf", "merged"])
    assert result.side_effects
    with serving("v/model.gguf") as address:
        assert ask(address, "From Oslo to Cairo", 1)[0] == THREE


def test_a_chat_is_also_asked_with_its_start_in_the_cache_and_only_once(llama, files, monkeypatch):
    asked, call = [], Client.call

    def noted(client, path, body=None):
        answer = call(client, path, body)
        if path.endswith("completions") and body["messages"][-1]["content"] == "Peru":
            asked.append(answer["timings"]["cache_n"] > 0)
        return answer

    monkeypatch.setattr(Client, "call", noted)
    write_lines("learn.jsonl", [{"messages": chat("Peru", "Lima")}])
    pt.fix(llama, "learn.jsonl", out="v", serve=files.f16, params="*3.mlp.down*")
    assert asked == [False, True]


def test_a_trigger_fires_on_other_frozen_weights_as_on_the_models_own():
    model, pins = deep("llama"), [Text(None, ids) for ids in torch.randint(4, 320, (6, 8)).tolist()]
    ordinary = [Text(None, ids) for ids in torch.randint(4, 320, (40, 24)).tolist()]
    layer, neuron = Layer.of(model.model.layers[3]), torch.tensor([5])
    lower = model.model.layers[:3].named_parameters("model.layers")
    rough = {name: own + 0.02 * torch.randn_like(own) for name, own in lower}
    twin = sharing(model, rough, [*layer.readers, layer.writer])
    views = [
        (Reader(Runner(Caller(own), Budget()), Progress(False)), pins) for own in (model, twin)
    ]

    def inputs(view, texts):
        return view[0].inputs(layer.readers[:1], texts, [[own.trigger] for own in texts])[0]

    with torch.no_grad():
        usual, own = inputs(views[0], ordinary), inputs(views[0], pins[:1])
        rows, wanted = torch.cat([own, usual]), torch.tensor([48.0] + [-100] * len(usual))
        layer.readers[0].weight[neuron] = torch.linalg.pinv(rows) @ wanted
        assert abs(layer.drive(0, inputs(views[1], pins[:1]), neuron) - 48) > 5
        align(layer, ordinary, views[0], views[1:])
        for view in views:
            assert float(layer.drive(0, inputs(view, pins[:1]), neuron)) == pytest.approx(48, abs=1)
