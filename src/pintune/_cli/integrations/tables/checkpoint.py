"""A table model on disk: a JSON description and its weights."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

from safetensors.torch import load_file, save_file
from torch import nn

from pintune._cli.formats.foreign import explained
from pintune._cli.formats.versioned import read_document, write_document
from pintune._cli.integrations.tables.features import Categorical, Numeric, TableEncoder
from pintune._cli.integrations.tables.networks import NETWORKS, Mlp, Ode
from pintune._cli.integrations.tasks import Classes, Regression

DESCRIPTION, _WEIGHTS = "table_model.json", "model.safetensors"
FORMAT, VERSION = "pintune-table-model", 1


@dataclass(frozen=True)
class TableCheckpoint:
    module: nn.Module
    encoder: TableEncoder
    task: Classes | Regression
    network: Ode | Mlp

    @classmethod
    def untrained(
        cls, encoder: TableEncoder, task: Classes | Regression, network: Ode | Mlp
    ) -> "TableCheckpoint":
        n_out = len(task.names) if isinstance(task, Classes) else 1
        return cls(network.build(encoder.size, n_out).eval(), encoder, task, network)

    @classmethod
    def load(cls, folder: Path) -> "TableCheckpoint":
        stored = read_document(folder / DESCRIPTION, FORMAT, VERSION)
        with explained(f"{folder / DESCRIPTION} is damaged"):
            features = [
                Categorical(**column) if "categories" in column else Numeric(**column)
                for column in stored["columns"]
            ]
            classes = stored.get("classes")
            task = Classes(tuple(classes)) if classes else Regression(**stored["regression"])
            network = NETWORKS[stored["network"].pop("name")](**stored["network"])
            checkpoint = cls.untrained(TableEncoder(features, stored["target"]), task, network)
        with explained(f"{folder / _WEIGHTS} is damaged"):
            checkpoint.module.load_state_dict(load_file(folder / _WEIGHTS))
        return checkpoint

    def save(self, folder: Path) -> None:
        task = self.task
        content = {
            "target": self.encoder.label_column,
            **(
                {"classes": task.names}
                if isinstance(task, Classes)
                else {"regression": asdict(task)}
            ),
            "columns": [asdict(feature) for feature in self.encoder.features],
            "network": {"name": self.network.name, **asdict(self.network)},
        }
        write_document(folder / DESCRIPTION, FORMAT, VERSION, content)
        save_file(self.module.state_dict(), folder / _WEIGHTS)

    def relabelled(self, names: Sequence[str]) -> "TableCheckpoint":
        old = len(cast(Classes, self.task).names)
        module = self.network.build(self.encoder.size, len(names)).eval()
        module.load_state_dict(self.network.resized(self.module.state_dict(), old, len(names)))
        module.to(next(self.module.parameters()).device)
        return replace(self, module=module, task=Classes(tuple(names)))
