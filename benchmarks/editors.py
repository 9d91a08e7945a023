"""Peers for editing GPT-2. Like pintune, they change feed-forward matrices low in the stack."""

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, pad

BLOCKS = (1, 2, 3)


class Batch:
    """Prompts with their completions, teacher-forced."""

    def __init__(self, tokenizer, prompts, completions):
        tokens = tokenizer([p + c for p, c in zip(prompts, completions, strict=True)], padding=True)
        self.tokens = tokens
        self.ids, self.mask = (
            torch.tensor(tokens["input_ids"]),
            torch.tensor(tokens["attention_mask"]),
        )
        starts = torch.tensor([len(ids) for ids in tokenizer(prompts)["input_ids"]])
        self.scored = (torch.arange(1, self.ids.shape[1]) >= starts[:, None]) & self.mask[
            :, 1:
        ].bool()
        self.groups = self.mask.sum(1).argsort().tensor_split(max(1, len(prompts) // 16))

    def logits(self, model, rows):
        """Logits at the completions' positions alone, and the tokens wanted there."""
        width = int(self.mask[rows].sum(1).max()) - 1
        states = model.transformer(self.ids[rows, :width], use_cache=False).last_hidden_state
        scored = self.scored[rows, :width]
        return model.lm_head(states[scored]), self.ids[rows, 1 : width + 1][scored]


def descend(model, parameters, batch, rate, steps=50):
    """Adam on the edits until they all hold, for ``steps`` at most."""
    optimizer = torch.optim.Adam(parameters, rate, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        done = True
        for rows in batch.groups:
            logits, wanted = batch.logits(model, rows)
            done &= torch.equal(logits.argmax(1), wanted)
            cross_entropy(logits, wanted, reduction="sum").backward()
        if done:
            return
        optimizer.step()


class FineTuning:
    def __init__(self, model, judge, pinned, rate):
        self.model, self.tokenizer, self.rate = model, judge.tokenizer, rate

    def __call__(self, prompts, completions, subjects):
        weights = [self.model.transformer.h[block].mlp.c_proj.weight for block in BLOCKS]
        batch = Batch(self.tokenizer, prompts, completions)
        descend(self.model, [weight.requires_grad_() for weight in weights], batch, self.rate)


class Lora(FineTuning):
    def __call__(self, prompts, completions, subjects):
        targets = [f"h.{block}.mlp.c_proj" for block in BLOCKS]
        config = LoraConfig(r=8, lora_alpha=16, target_modules=targets, fan_in_fan_out=True)
        adapted = get_peft_model(self.model, config).eval()
        trained = [p for p in adapted.parameters() if p.requires_grad]
        descend(self.model, trained, Batch(self.tokenizer, prompts, completions), self.rate)
        adapted.merge_and_unload()


class NullSpace:
    """Our version of AlphaEdit (arXiv 2410.02355), with one prompt per edit.

    It finds a state for each subject's last token that gives the completion, and spreads the change
    over the blocks by least squares. That stays within the near-null space of the keys of ordinary
    text, and spares the keys of earlier edits.
    """

    def __init__(self, model, judge, pinned, threshold=2e-2, ridge=1.0):
        self.model, self.judge, self.threshold, self.ridge = model, judge, threshold, ridge
        self.spaces, self.earlier = [], [[] for _ in BLOCKS]

    def __call__(self, prompts, completions, subjects):
        self.spaces = self.spaces or self.null_spaces()
        batch = Batch(self.judge.tokenizer, prompts, completions)
        lasts = [p.rfind(s) + len(s) - 1 for p, s in zip(prompts, subjects, strict=True)]
        ends = torch.tensor([batch.tokens.char_to_token(*place) for place in enumerate(lasts)])
        at = torch.arange(len(ends)), ends
        target = self.wanted_states(batch, self.look(batch.ids)[1][at], ends)
        for i, block in enumerate(BLOCKS):
            keys, state = self.look(batch.ids)
            self.earlier[i].insert(0, keys[i][at] @ self.spaces[i])
            keys = torch.cat(self.earlier[i])
            residual = (target - state[at]) / (len(BLOCKS) - i)
            residual = pad(residual, [0, 0, 0, len(keys) - len(ends)])
            gram = keys @ keys.T + self.ridge * torch.eye(len(keys))
            change = self.spaces[i] @ (keys.T @ torch.linalg.solve(gram, residual))
            self.model.transformer.h[block].mlp.c_proj.weight.data += change

    @torch.no_grad()
    def look(self, ids):
        """Each edited layer's inputs, and the last edited block's output."""
        body, keys = self.model.transformer, []
        hooks = [
            body.h[b].mlp.c_proj.register_forward_pre_hook(lambda _, args: keys.append(args[0]))
            for b in BLOCKS
        ]
        state = body.wte(ids) + body.wpe.weight[: ids.shape[1]]
        for block in body.h[: BLOCKS[-1] + 1]:
            state = block(state)
        for hook in hooks:
            hook.remove()
        return keys, state

    def null_spaces(self):
        reference, moments = self.judge.windows(self.judge.reference, 32, 192), [0] * len(BLOCKS)
        for ids in reference.split(16):
            for i, keys in enumerate(self.look(ids)[0]):
                moments[i] += keys.flatten(0, 1).T @ keys.flatten(0, 1) / reference.numel()
        pairs = map(torch.linalg.eigh, moments)
        return [vectors[:, values < self.threshold] for values, vectors in pairs]

    def wanted_states(self, batch, start, ends):
        shift = torch.zeros_like(start, requires_grad=True)
        optimizer, limit = torch.optim.Adam([shift], 0.5), 0.75 * start.norm(dim=1, keepdim=True)
        for _ in range(20):
            optimizer.zero_grad()
            for rows in batch.groups:

                def nudge(_, args, output, rows=rows):
                    return output.index_put(
                        (torch.arange(len(rows)), ends[rows]), shift[rows], True
                    )

                with self.model.transformer.h[BLOCKS[-1]].register_forward_hook(nudge):
                    cross_entropy(*batch.logits(self.model, rows), reduction="sum").backward()
            optimizer.step()
            shift.data *= (limit / shift.data.norm(dim=1, keepdim=True)).clamp(max=1)
        return start + shift.detach()
