"""A PEFT adapter, added to the weights of its base model and rounded to their dtype."""

from torch import nn

from pintune._model.evaluator import Evaluator
from pintune._model.sharing import sharing, values_of
from pintune._runtimes.served import Served


class Merged(Served):
    coarse = False

    def require_fit(self, model: nn.Module) -> None:
        if not hasattr(model, "peft_config"):
            raise ValueError("`serve='merged'` is for adapters; `lora=True` makes one")

    def convert(self, evaluator: Evaluator) -> nn.Module:
        return self.copy_of(evaluator.call.model)

    def copy_of(self, model: nn.Module) -> nn.Module:
        self.require_fit(model)
        own = {k: v.clone() if ".base_layer." in k else v for k, v in values_of(model).items()}
        with self.explaining("can't be made of this adapter"):
            return sharing(model, own).merge_and_unload().eval()
