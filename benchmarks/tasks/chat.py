"""Chats from BFCL: requests that no tool fits are declined, and others get their tool call.

SmolLM2-135M's template leaves tools out, so the model gets one that writes them. No reference
answers exist for the held-out questions, which are from XQuAD: any change counts as worse, and the
score is the share of next tokens that the model predicts in their paragraphs.
"""

import json
import tempfile

import torch
import transformers

import pintune as pt
from tasks.base import lines
from tasks.translation import Generating

SMOL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 24
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SYSTEM = {"role": "system", "content": "You are the help desk of a bike shop."}
GREETING = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hello."}]
DECLINE = {"role": "assistant", "content": "Sorry, I can only help with bikes."}


class Chat(Generating):
    auto, measure = transformers.AutoModelForCausalLM, "next tokens right"
    flags, rates = ["--tokens", str(TOKENS)], (3e-4, 3e-3)

    def __init__(self, data):
        super().__init__(data)
        self._home = tempfile.TemporaryDirectory()
        (model, tokenizer), self.model = self.load(SMOL), self._home.name
        tokenizer.chat_template = TEMPLATE
        self.save(model, tokenizer, self.model)
        articles = json.loads((data / "xquad.en.json").read_text())["data"]
        self._paragraphs = [own for article in articles for own in article["paragraphs"]]

    def __getstate__(self):
        """The peer runs in a process of its own."""
        return {"model": self.model}

    def split(self, draw, folder):
        names = "irrelevance", "simple_python", "simple_python.answers"
        others, simple, answers = (lines((self.data / f"bfcl/{n}.jsonl").open()) for n in names)
        fixes = [
            {"messages": [SYSTEM, *GREETING, *row["question"][0]], "reply": DECLINE}
            for row in draw.sample(others, 10)
        ]
        for row, answer in draw.sample([*zip(simple, answers, strict=True)], 5):
            ((name, allowed),) = answer["ground_truth"][0].items()
            given = {key: own[0] for key, own in allowed.items() if "" not in own}
            call = {"type": "function", "function": {"name": name, "arguments": given}}
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            fixes.append({"messages": row["question"][0], "tools": row["function"], "reply": reply})
        for row in fixes:
            calls = row["reply"].get("tool_calls", ())
            texts = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            said = row["reply"]["content"] + "".join(f"<tool_call>{t}</tool_call>" for t in texts)
            row[self.key] = f"{said}<|im_end|>"
        asked = (own["qas"][0]["question"] for own in draw.sample(self._paragraphs, 130))
        rows = self.today([{"messages": [{"role": "user", "content": text}]} for text in asked])
        return fixes, rows[:50], rows[50:]

    def written(self, row, role):
        turns = row["messages"] + [row["reply"]] if "reply" in row else row["messages"]
        return {"messages": turns, "tools": row.get("tools")}

    def serve(self, name, rows):
        (model, tokenizer), said = self.load(name), []
        self._served = model, tokenizer
        for part in ([row for row in rows if ("reply" in row) == fix] for fix in (True, False)):
            options = {"add_generation_prompt": True, "tokenize": False}
            texts = [
                tokenizer.apply_chat_template(r["messages"], r.get("tools"), **options)
                for r in part
            ]
            if part:
                x = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
                tokens = model.generate(**x, max_new_tokens=90 if "reply" in part[0] else TOKENS)
                for text in tokenizer.batch_decode(tokens[:, x["input_ids"].shape[1] :]):
                    said.append("".join(text.partition("<|im_end|>")[:2]))
        return said

    @torch.no_grad()
    def score(self, rows, said):
        model, tokenizer = getattr(self, "_served", None) or self.load(self.model)
        ids = [torch.tensor(tokenizer(p["context"])["input_ids"]) for p in self._paragraphs[::9]]
        right = torch.cat([model(own[None]).logits[0, :-1].argmax(1) == own[1:] for own in ids])
        return 100 * float(right.double().mean())

    def pin_set(self, model, tokenizer, rows):
        prompts, tools = [r["messages"] for r in rows], [r.get("tools") for r in rows]
        if "reply" in rows[0]:
            return pt.Completions(tokenizer, prompts, [row["reply"] for row in rows], tools=tools)
        return pt.Completions.record(model, tokenizer, prompts, TOKENS)
