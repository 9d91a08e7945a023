"""Peers for editing GPT-2. They change the same three matrices as pintune."""

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy

BLOCKS = (2, 3, 4)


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


def descend(model, parameters, batch, rate, steps=200):
    """Adam on the edits until they all hold."""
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


def fine_tune(model, batch, rate):
    layers = [model.transformer.h[block].mlp.c_proj for block in BLOCKS]
    descend(model, [layer.weight.requires_grad_() for layer in layers], batch, rate)


def lora(model, batch, rate):
    targets = [f"h.{block}.mlp.c_proj" for block in BLOCKS]
    config = LoraConfig(r=8, lora_alpha=16, target_modules=targets, fan_in_fan_out=True)
    adapted = get_peft_model(model, config).eval()
    descend(model, [p for p in adapted.parameters() if p.requires_grad], batch, rate)
    adapted.merge_and_unload()


def null_space(model, batch, subject_ends, reference, threshold=2e-2, ridge=1.0):
    """Our version of AlphaEdit (arXiv 2410.02355), with one prompt per edit.

    It finds a state for each subject's last token that gives the completion, and spreads the change
    over the blocks by least squares, within the near-null space of the keys of ``reference``.
    """
    blocks, everyone = model.transformer.h, torch.arange(len(subject_ends))

    @torch.no_grad()
    def look(ids):
        """Each edited layer's inputs, and the last edited block's output."""
        keys = []
        hooks = [
            blocks[b].mlp.c_proj.register_forward_pre_hook(lambda _, args: keys.append(args[0]))
            for b in BLOCKS
        ]
        state = model.transformer.wte(ids) + model.transformer.wpe.weight[: ids.shape[1]]
        for block in blocks[: BLOCKS[-1] + 1]:
            state = block(state)
        for hook in hooks:
            hook.remove()
        return keys, state

    start = look(batch.ids)[1][everyone, subject_ends]
    shift = torch.zeros_like(start, requires_grad=True)
    optimizer, limit = torch.optim.Adam([shift], 0.5), 0.75 * start.norm(dim=1, keepdim=True)
    for _ in range(20):
        optimizer.zero_grad()
        for rows in batch.groups:

            def nudge(_, args, output, rows=rows):
                return output.index_put(
                    (torch.arange(len(rows)), subject_ends[rows]), shift[rows], True
                )

            with blocks[BLOCKS[-1]].register_forward_hook(nudge):
                cross_entropy(*batch.logits(model, rows), reduction="sum").backward()
        optimizer.step()
        shift.data *= (limit / shift.data.norm(dim=1, keepdim=True)).clamp(max=1)
    target = start + shift.detach()

    moments = [0] * len(BLOCKS)
    for ids in reference.split(16):
        for i, keys in enumerate(look(ids)[0]):
            moments[i] += keys.flatten(0, 1).T @ keys.flatten(0, 1) / reference.numel()
    for i, block in enumerate(BLOCKS):
        values, vectors = torch.linalg.eigh(moments[i])
        null = vectors[:, values < threshold]
        keys, state = look(batch.ids)
        keys = keys[i][everyone, subject_ends] @ null
        residual = (target - state[everyone, subject_ends]) / (len(BLOCKS) - i)
        weights = torch.linalg.solve(keys @ keys.T + ridge * torch.eye(len(keys)), residual)
        blocks[block].mlp.c_proj.weight.data += null @ (keys.T @ weights)
