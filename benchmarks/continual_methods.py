"""Continual learners for continual.py. The peers are our own versions, written from their papers.

A learner gets one task at a time, as batches, and may keep ``memory`` samples in all.
"""

import torch
from torch.nn.functional import cross_entropy, mse_loss

import pintune as pt

REPLAYED = 128  # Stored samples per draw. It is also what the guard rehearses on this model.


class FineTuning:
    def __init__(self, model, memory, rate):
        self.model, self.memory = model, memory
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.SGD(self.parameters, rate)

    def learn(self, x, y, batches):
        for rows in batches:
            self.optimizer.zero_grad()
            self.backward(x[rows], y[rows])
            self.optimizer.step()
        self.remember(x, y)

    def backward(self, x, y):
        cross_entropy(self.model(x), y).backward()

    def remember(self, x, y):
        """After a task."""


class Ewc(FineTuning):
    """Online EWC (Schwarz et al., 2018). It keeps two numbers per weight and no samples."""

    def __init__(self, model, memory, rate, strength):
        super().__init__(model, memory, rate)
        self.pull = rate * strength
        self.fisher = [torch.zeros_like(p) for p in self.parameters]
        self.anchors = []
        self.optimizer.register_step_post_hook(self.penalise)

    def penalise(self, *_):
        """The penalty's proximal step, which unlike its gradient is stable at any strength."""
        for parameter, (anchor, share) in zip(self.parameters, self.anchors, strict=False):
            parameter.data.lerp_(anchor, share)

    def remember(self, x, y):
        rows = torch.randperm(len(x))[:300]
        for row in rows[:, None]:
            logits = self.model(x[row])
            loss = cross_entropy(logits, logits.softmax(1).multinomial(1)[0])
            grads = torch.autograd.grad(loss, self.parameters)
            for fisher, grad in zip(self.fisher, grads, strict=True):
                fisher.addcmul_(grad, grad, value=1 / len(rows))
        self.anchors = [
            (parameter.detach().clone(), 1 - 1 / (1 + self.pull * fisher))
            for parameter, fisher in zip(self.parameters, self.fisher, strict=True)
        ]


class PerTask(FineTuning):
    """Shares the memory equally among the tasks so far."""

    def __init__(self, model, memory, rate):
        super().__init__(model, memory, rate)
        self.tasks, self.stored = [], None

    def choose(self, x, y):
        rows = torch.randperm(len(x))[: self.memory]
        return x[rows], y[rows]

    def remember(self, x, y):
        self.tasks.append(self.choose(x, y))
        share = self.memory // len(self.tasks)
        self.tasks = [[part[:share] for part in task] for task in self.tasks]
        self.stored = [torch.cat(parts) for parts in zip(*self.tasks, strict=True)]

    def draw(self):
        rows = torch.randperm(len(self.stored[0]))[:REPLAYED]
        return [part[rows] for part in self.stored]


class AGem(PerTask):
    """Chaudhry et al. (2019): the gradient may not oppose that of the stored samples."""

    def backward(self, x, y):
        super().backward(x, y)
        if self.stored is None:
            return
        old_x, old_y = self.draw()
        old = torch.autograd.grad(cross_entropy(self.model(old_x), old_y), self.parameters)
        pairs = [(p.grad, grad) for p, grad in zip(self.parameters, old, strict=True)]
        overlap = sum((new * grad).sum() for new, grad in pairs)
        if overlap < 0:
            share = overlap / sum(grad.square().sum() for grad in old)
            for new, grad in pairs:
                new -= share * grad


class Der(FineTuning):
    """DER++ (Buzzega et al., 2020) on a reservoir. With ``alpha=0`` it is plain replay."""

    def __init__(self, model, memory, rate, alpha=0.0, beta=1.0):
        super().__init__(model, memory, rate)
        self.alpha, self.beta, self.seen = alpha, beta, 0
        self.slots = torch.zeros(memory, 784), torch.zeros(memory).long(), torch.zeros(memory, 10)

    def draw(self):
        rows = torch.randperm(min(self.seen, self.memory))[:REPLAYED]
        return [part[rows] for part in self.slots]

    def backward(self, x, y):
        logits = self.model(x)
        loss = cross_entropy(logits, y)
        (loss + replay_loss(self) if self.seen else loss).backward()
        turns = self.seen + torch.arange(len(x))
        slots = turns.where(turns < self.memory, (torch.rand(len(x)) * (turns + 1)).long())
        enters = slots < self.memory
        for store, part in zip(self.slots, (x, y, logits.detach()), strict=True):
            store[slots[enters]] = part[enters]
        self.seen += len(x)


class DerSelected(PerTask):
    """DER++ on the samples that ``select_pins`` picks, with their logits at the end of a task."""

    def __init__(self, model, memory, rate, alpha, beta):
        super().__init__(model, memory, rate)
        self.alpha, self.beta = alpha, beta

    def choose(self, x, y):
        pins = pt.select_pins(self.model, x, y, self.memory // (len(self.tasks) + 1))
        return pins.x, pins.y, self.model(pins.x).detach()

    def backward(self, x, y):
        loss = cross_entropy(self.model(x), y)
        (loss + replay_loss(self) if self.stored else loss).backward()


def replay_loss(learner):
    x, y, _ = learner.draw()
    loss = learner.beta * cross_entropy(learner.model(x), y)
    if learner.alpha:
        x, _, logits = learner.draw()
        loss = loss + learner.alpha * mse_loss(learner.model(x), logits)
    return loss


class Protected(PerTask):
    """``protect`` with its defaults, on random label pins."""

    def choose(self, x, y):
        x, y = super().choose(*(part[self.model(x).argmax(1) == y] for part in (x, y)))
        return x, y

    def learn(self, x, y, batches):
        with pt.protect(self.model, pt.Labels(*self.stored) if self.stored else None) as guard:
            for rows in batches:
                self.optimizer.zero_grad()
                self.backward(x[rows], y[rows])
                self.optimizer.step()
                guard.step()
        self.remember(x, y)


class ProtectedSelected(Protected):
    def choose(self, x, y):
        pins = pt.select_pins(self.model, x, y, self.memory // (len(self.tasks) + 1))
        return pins.x, pins.y
