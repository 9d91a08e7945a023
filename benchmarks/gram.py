"""The Gram matrix of an MLP's Jacobian over 1,000 rows, beside torch.func and torchjd."""

from statistics import median

import digits
import torch
from common import Table, arguments, timed
from torch.func import functional_call, grad, vmap
from torchjd.autogram import Engine

from pintune._inputs.inputs import Inputs
from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric
from pintune._jacobian.tape import Tape
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluators, Runner
from pintune._model.rows import Rows

ROWS = 1000


def by_pintune(model, x, rows):
    """From nothing: the probe of the model and the self-check are timed too."""
    with torch.no_grad():
        runner = Runner(Caller(model), Budget())
        evaluators = Evaluators(runner, [runner.evaluator(Inputs.of(x))])
        tape = Tape(list(model.parameters()), x.dtype)
        return Lineariser(evaluators, tape, Metric(), Budget())(rows).gram()


def by_torch_func(model, x, rows):
    def logit(parameters, sample, direction):
        return functional_call(model, parameters, sample) @ direction

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    directions = torch.eye(10)[rows.index]
    jacobian = vmap(grad(logit), (None, 0, 0))(parameters, x, directions)
    return sum(part.flatten(1) @ part.flatten(1).T for part in jacobian.values())


def main():
    arguments(__doc__, data=False, seeds=0).parse_args()
    torch.manual_seed(0)
    model, x, index = digits.mlp(), torch.rand(ROWS, 784), torch.randint(10, (ROWS,))
    rows = Rows(torch.arange(ROWS), index, torch.zeros(ROWS), torch.ones(ROWS))
    hooked = digits.mlp()
    hooked.load_state_dict(model.state_dict())
    engine = Engine(hooked, batch_dim=0)
    methods = {
        "pintune": lambda: by_pintune(model, x, rows),
        "torch.func": lambda: by_torch_func(model, x, rows),
        "torchjd": lambda: engine.compute_gramian(rows.read(hooked(x))),
    }
    table, ours = Table("method", "time", "ratio", "largest relative difference"), None
    for name, method in methods.items():
        gram = method()  # Also the warm-up.
        seconds = median(timed(method)[1] for _ in range(3 if ours else 15))
        ours = ours or (gram, seconds)
        difference = (gram - ours[0]).abs().max() / gram.abs().max()
        table.row(name, f"{seconds:.3f} s", f"{seconds / ours[1]:.0f}", f"{difference:.0e}")


if __name__ == "__main__":
    main()
