import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import pintune as pt
from tests.kit import run
from tests.language import tiny
from tests.tasks.tiny import saved, write_lines

pytestmark = pytest.mark.usefixtures("here", "any_perplexity")
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role[0] }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<stop>\n{% endfor %}{% if add_generation_prompt %}<turn>a\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "map", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "map", "arguments": '{"x": 1}'}}


def turns(*said, roles=("system", "user", "assistant", "user", "assistant")):
    return [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]


def asked(text):
    return turns(text, roles=["user"])


def chat_model(template=TEMPLATE):
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer("gpt2")
    tokenizer.chat_template, model.generation_config.eos_token_id = template, [0, 3]
    return model, tokenizer


def reply(folder, messages, tools=None, tokens=20):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    x = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
    ids = torch.tensor([x["input_ids"]])
    return tokenizer.decode(model.generate(ids, max_new_tokens=tokens)[0, ids.shape[1] :])


def test_several_turns_and_a_tool_call_are_learnt_through_the_template():
    base, long = saved("base", *chat_model()), turns("is", "Peru", "Lima", "Japan", "Tokyo")
    call = [*asked("Oslo"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    write_lines("learn.jsonl", [{"messages": long}, {"messages": call, "tools": TOOLS}])
    write_lines("keep.jsonl", [{"messages": asked(city)} for city in tiny.CITIES[:3]])
    run("fix", base, "--learn", "learn.jsonl", "--keep", "keep.jsonl", "--tokens", 4, "--out", "v")
    assert reply("v", long[:-1]) == "Tokyo<stop>"
    assert reply("v", call[:-1], TOOLS) == 'map{"x": 1}<stop>'
    for city in tiny.CITIES[:3]:
        assert reply("v", asked(city), tokens=4) == reply(base, asked(city), tokens=4)
    said = run("predict", "v", "learn.jsonl", "--tokens", 20, "--scores")
    assert said.predictions == ["Tokyo", 'map{"x": 1}']
    assert all(0 < float(row["score"]) <= 1 for row in said.rows)
    assert json.loads(Path("v.pintune/ledger.json").read_text())["version"] == 5
    assert "assistant: Lima" in Path("v.pintune/report.html").read_text()
    run("verify", "v", "--pins", "learn.jsonl")


def test_in_python_an_answer_may_be_a_message():
    model, tokenizer = chat_model()
    answer = {"role": "assistant", "tool_calls": [CALL]}
    pt.tune(model, pt.Completions(tokenizer, [asked("Oslo")], [answer], tools=[TOOLS]))
    assert reply(saved("v", model, tokenizer), asked("Oslo"), TOOLS) == 'map{"x": 1}<stop>'


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (asked("Peru"), "no answer"),
        (turns("is", "Peru", ""), "the conversation has no answer"),
        ([{"who": "human", "value": "Peru"}], "messages must be a list of objects"),
        ("Peru", 'column "messages" is not valid JSON'),
        (turns("Lima", roles=["assistant"]), "the conversation has no turn of a user"),
        (turns("is", "Peru " * 70, "Lima"), "the prompt and its completion have"),
        (
            [*asked("Oslo"), {"role": "assistant", "tool_calls": [CALL]}],
            "the model's chat template leaves out tool_calls",
        ),
    ],
)
def test_a_bad_row_is_named(messages, message):
    write_lines("learn.jsonl", [{"messages": turns("is", "Peru", "Lima")}, {"messages": messages}])
    base = saved("base", *chat_model(tiny.CHAT))
    outcome = run("fix", base, "--learn", "learn.jsonl", "--out", "v", code=2)
    assert f"learn.jsonl, row 2: {message}" in outcome.err


def test_a_template_that_ignores_tools_is_pointed_out():
    with pytest.warns(UserWarning, match="ignores tools"):
        pt.Completions(chat_model(tiny.CHAT)[1], [asked("Oslo")], ["Lima"], tools=[TOOLS])


def verified(records, name="a.jsonl", *flags, template=TEMPLATE, code=1):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), name)
    else:
        write_lines(name, records)
    base = saved("base", *chat_model(template))
    return run("verify", base, "--pins", name, "--json", *flags, code=code)


def answered(**answer):
    return {"messages": [*asked("Oslo"), {"role": "assistant", **answer}]}


def test_rows_of_parquet_do_not_gain_each_others_keys():
    calls = [{"function": {"name": "map", "arguments": own}} for own in ({"x": 1}, {"y": 2})]
    found = verified([answered(tool_calls=[call]) for call in calls], "a.parquet").json["broken"]
    assert [own["completion"] for own in found] == ['map{"x": 1}', 'map{"y": 2}']


def test_an_answer_in_parts_is_its_text_and_ends_under_any_template():
    parts = [{"type": "text", "text": text} for text in ("Li", "ma")]
    template = TEMPLATE.replace("<stop>", "")
    (found,) = verified([answered(content=parts)], template=template).json["broken"]
    assert (found["completion"], found["end"]) == ("Lima", True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Oslo", "completion": "Lima", "tools": TOOLS}, "tools need a conversation"),
        (answered(content="a", function_call={"name": "map"}), "don't read function_call"),
        (answered(content="a") | {"functions": [{"name": "map"}]}, "don't read functions"),
    ],
)
def test_what_a_template_would_never_see_is_refused(record, message):
    assert message in verified([record], "a.jsonl", "--chat", code=2).err


def test_arguments_that_a_server_must_parse_are_pointed_out():
    earlier = answered(tool_calls=[CALL])["messages"]
    records = [{"messages": earlier + turns("1", "Lima", roles=["tool", "assistant"])}]
    assert "parses them first" in verified([*records, answered(content="a")]).err


def test_a_role_is_read_in_any_case_and_an_unknown_one_is_refused():
    plain, shouted = (
        verified([{"messages": turns("Peru", "Lima", roles=roles)}])
        for roles in (["user", "assistant"], [" USER ", "Assistant"])
    )
    assert shouted.json["broken"][0]["inputs"] == plain.json["broken"][0]["inputs"]
    write_lines("a.jsonl", [{"messages": turns("Peru", "Lima", roles=["human", "assistant"])}])
    assert 'the role "human" is none of' in run("verify", "base", "--pins", "a.jsonl", code=2).err
