"""Peers for editing a language model. They get pintune's pins, blocks, wordings and text."""

import random
from contextlib import ExitStack, suppress

import torch
from torch.nn.functional import cross_entropy, kl_div

from pintune._language import corpus, forcing
from pintune._language.editors.neurons import Layer
from pintune._language.editors.wordings import Edit, Wordings
from pintune._language.leads import padded
from pintune._language.metric import FarEnough, batches
from pintune._language.prompts import Encoded
from pintune._model.parameters import repeated_blocks


def forced(model, texts, tokens=256):
    """In batches of ``(prompt, completion)``: the rows, the completions' logits, and their ids."""
    for rows in batches([len(prompt + rest) for prompt, rest in texts], tokens):
        yield rows, *logits(model, [texts[row] for row in rows])


def logits(model, texts):
    inputs = forcing.continuations(*zip(*texts, strict=True), [[]] * len(texts))
    batch = inputs.assemble(inputs.take(slice(None)))
    states, scored = model.base_model(batch["input_ids"], use_cache=False)[0], batch["answer"] > 0
    return model.lm_head(states[scored]), batch["answer"][scored] - 1


@torch.no_grad()
def hold(model, texts):
    return all(torch.equal(found.argmax(1), wanted) for _, found, wanted in forced(model, texts))


class Peer:
    """Changes the last feed-forward matrix of the blocks at these twelfths of the stack."""

    def __init__(self, model, tokenizer, pinned, twelfths=(1, 2, 3, 4, 5), tokens=3072):
        self.model, self.tokenizer, self.tokens = model.requires_grad_(False), tokenizer, tokens
        blocks = repeated_blocks(model)
        self.blocks = [blocks[k * len(blocks) // 12] for k in twelfths]
        self.layers = [Layer.of(block) for block in self.blocks]
        prompts = tokenizer(pinned)["input_ids"]
        with torch.no_grad():
            self.pins = [(p, [int(logits(model, [(p, [0])])[0].argmax())]) for p in prompts]
        self.text = None

    def __call__(self, prompts, completions, subjects):
        edits = []
        for prompt, completion, subject in zip(prompts, completions, subjects, strict=True):
            own = Encoded.of(self.tokenizer, prompt, False)
            answer = own.continued(self.tokenizer, completion)
            marks = own.template(self.tokenizer, subject)
            edits.append(Edit.of(own.ids, answer, marks))
        if self.text is None:
            openings = [token for prompt, _ in self.pins for token in prompt]
            with torch.no_grad():
                self.text = corpus.sampled(self.model, openings, self.tokens, 256)
            self.wordings = Wordings(self.tokenizer, self.text, 1024)
        self.edit(edits)
        self.pins += [(edit.prompt, edit.completion) for edit in edits]


class FineTuning(Peer):
    """Adam on the edits in new wordings and their own, with pins replayed and a KL term.

    Each step replays 48 pins, the broken ones first. It ends when all hold, or after ``steps``.
    """

    def __init__(self, *given, rate=5e-4, weight=10.0, steps=30):
        super().__init__(*given)
        self.rate, self.weight, self.steps = rate, weight, steps

    def edit(self, edits):
        model, draw = self.model, random.Random(0)
        weights = [layer.writer.weight.requires_grad_() for layer in self.layers]
        optimizer, broken = torch.optim.Adam(weights, self.rate, fused=True), []
        windows = [(ids[:1], ids[1:16]) for ids in self.text[:64]]
        with torch.no_grad():
            old = [logits(model, [window])[0].log_softmax(1) for window in windows]
        own = [(edit.prompt, edit.completion) for edit in edits]
        for step in range(self.steps):
            optimizer.param_groups[0]["lr"] = self.rate * min(1, 2 - 2 * step / self.steps)
            optimizer.zero_grad()
            some = [
                e if (i + step) % 3 == 0 else self.wordings.varied(e) for i, e in enumerate(edits)
            ]
            texts = [(edit.prompt, edit.completion) for edit in some]
            texts += [*broken, *draw.sample(self.pins, 48)][:48]
            for _, found, wanted in forced(model, texts):
                (cross_entropy(found, wanted, reduction="sum") / len(edits)).backward()
            rows = draw.sample(range(len(windows)), 12)
            now = logits(model, [windows[row] for row in rows])[0].log_softmax(1)
            before = torch.cat([old[row] for row in rows])
            (self.weight * kl_div(now, before, reduction="batchmean", log_target=True)).backward()
            optimizer.step()
            if step >= 9 and step % 5 == 4:
                broken = self.broken(self.pins)
                if not broken and hold(model, own):
                    return

    @torch.no_grad()
    def broken(self, pins):
        found = []
        for rows, scores, wanted in forced(self.model, pins):
            wrong = (scores.argmax(1) != wanted).split([len(pins[row][1]) for row in rows])
            found += [pins[row] for row, own in zip(rows, wrong, strict=True) if own.any()]
        return found


class NullSpace(Peer):
    """Our version of AlphaEdit (arXiv 2410.02355).

    It finds a state for each subject's last token that gives the completion, and spreads the change
    over the blocks by least squares. That stays within the near-null space of the keys of ordinary
    text, and spares the keys of the pins' tokens and of earlier edits.
    """

    def __init__(
        self, *given, twelfths=(1, 2, 3, 4, 5), ridge=10.0, steps=15, clamp=0.75, text=0.03
    ):
        super().__init__(*given, twelfths, 6144)
        self.ridge, self.steps, self.clamp, self.text_weight = ridge, steps, clamp, text
        self.spaces, self.kept = [], []

    def edit(self, edits):
        if not self.spaces:
            self.prepare()
        copies = [[own.named for own in self.wordings.placings(edit, 5)] for edit in edits]
        copies = [[ids for ids in own if len(ids) > 1] for own in copies]
        named, sizes = [ids for own in copies for ids in own], [*map(len, copies)]

        def mean(states):
            return torch.stack([part.mean(0) for part in states.split(sizes)])

        start = mean(self.look(named, last=True)[-1])
        target = start + self.shifts(edits, self.clamp * start.norm(dim=1, keepdim=True))
        for i, (layer, space) in enumerate(zip(self.layers, self.spaces, strict=True)):
            seen = self.look(named, last=True)
            keys, left = mean(seen[i]) @ space, len(self.layers) - i
            self.kept[i] += keys.T @ keys
            moment = self.kept[i] + self.ridge * torch.eye(len(keys.T))
            residual = (target - mean(seen[-1])) / left
            layer.values.add_(space @ torch.linalg.solve(moment, keys.T @ residual))

    def prepare(self):
        """The null space leaves out the tenth of the directions that ordinary text uses most."""
        pinned = self.look([prompt for prompt, _ in self.pins])
        for keys, own in zip(self.look(self.text)[:-1], pinned, strict=False):
            values, vectors = torch.linalg.eigh(keys.T @ keys)
            self.spaces.append(vectors[:, : len(vectors) * 9 // 10])
            own = own @ self.spaces[-1]
            self.kept.append(own.T @ own + values[: len(own.T)].diag() * self.text_weight)

    @torch.no_grad()
    def look(self, texts, last=False):
        """Each edited layer's inputs, and then the last edited block's output."""
        found = [None] * len(texts)
        for rows in batches([*map(len, texts)], 512):
            seen = []

            def stop(_, args, output, seen=seen):
                seen.append(output[0] if isinstance(output, tuple) else output)
                raise FarEnough

            with ExitStack() as stack, suppress(FarEnough):
                for layer in self.layers:
                    see = lambda _, args, seen=seen: seen.append(args[0])  # noqa: E731
                    stack.enter_context(layer.writer.register_forward_pre_hook(see))
                stack.enter_context(self.blocks[-1].register_forward_hook(stop))
                ids = padded([texts[row] for row in rows], len(texts[rows[0]]), 0)
                self.model.base_model(ids, use_cache=False)
            for i, row in enumerate(rows):
                end = len(texts[row])
                found[row] = [states[i, (end - 1) * last : end].clone() for states in seen]
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def shifts(self, edits, limit):
        shift = torch.zeros(len(edits), self.layers[0].values.shape[1], requires_grad=True)
        optimizer = torch.optim.Adam([shift], float(limit.median()) / 100)
        for _ in range(self.steps):
            optimizer.zero_grad()
            some = [*map(self.wordings.varied, edits)]
            texts = [(edit.prompt, edit.completion) for edit in some]
            for rows in batches([len(prompt + rest) for prompt, rest in texts], 256):
                at = torch.arange(len(rows)), torch.tensor([len(some[r].named) - 1 for r in rows])

                def nudge(_, args, output, at=at, rows=rows):
                    return output.index_put(at, shift[rows], True)

                with self.layers[-1].writer.register_forward_hook(nudge):
                    found = logits(self.model, [texts[row] for row in rows])
                    cross_entropy(*found, reduction="sum").backward()
            optimizer.step()
            shift.data *= (limit / shift.data.norm(dim=1, keepdim=True)).clamp(max=1)
        return shift.detach()
