"""Models that pintune trains on a table. On disk, a JSON description and the weights."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, float64

from pintune._errors import explained
from pintune._formats.samples import Pin, Sample
from pintune._formats.table import Names, Table
from pintune._formats.versioned import read_document, write_document
from pintune._huggingface.checkpoint import Checkpoint
from pintune._tasks.boxes.task import BoxTask
from pintune._tasks.heads.classes import Classes
from pintune._tasks.heads.regression import Regression
from pintune._tasks.table.features import Categorical, Numeric, TableEncoder
from pintune._tasks.table.networks import NETWORKS, Mlp, Ode

DESCRIPTION, _WEIGHTS = "table_model.json", "model.safetensors"
FORMAT, VERSION = "pintune-table-model", 1
_EXPORTED = (
    "the ONNX file takes a float32 vector for each row, in the order of the columns in "
    f"{DESCRIPTION}. A number is (value − mean) / scale, or 0 if it is missing, and with "
    '"gaps" a 1 follows if it is missing, else a 0. A category is one-hot, in lower case'
)


class TableTask(BoxTask):
    head: Classes | Regression
    advice = "If it has no header row, pass `no_header=True`."
    chunk = 16384

    def __init__(
        self, encoder: TableEncoder, head: Classes | Regression, network: Ode | Mlp
    ) -> None:
        """An untrained model."""
        super().__init__(head)
        self.encoder, self.network, self.label_column = encoder, network, encoder.label_column
        self.module = network.build(encoder.size, len(head.names) or 1).eval()

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        return Path(checkpoint.name, DESCRIPTION).is_file()

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "TableTask":
        folder = Path(checkpoint.name)
        stored = read_document(folder / DESCRIPTION, FORMAT, VERSION)
        with explained(f"{folder / DESCRIPTION} is damaged"):
            features = [
                Categorical(**column) if "categories" in column else Numeric(**column)
                for column in stored["columns"]
            ]
            classes = stored.get("classes")
            head = Classes(tuple(classes)) if classes else Regression(**stored["regression"])
            network = NETWORKS[stored["network"].pop("name")](**stored["network"])
            task = cls(TableEncoder(features, stored["target"]), head, network)
        with explained(f"{folder / _WEIGHTS} is damaged"):
            task.module.load_state_dict(load_file(folder / _WEIGHTS))
        return task

    def save(self, folder: Path) -> None:
        names = self.head.names
        content = {
            "target": self.label_column,
            **({"classes": names} if names else {"regression": asdict(self.head)}),
            "columns": [asdict(feature) for feature in self.encoder.features],
            "network": {"name": self.network.name, **asdict(self.network)},
        }
        write_document(folder / DESCRIPTION, FORMAT, VERSION, content)
        save_file(self.module.state_dict(), folder / _WEIGHTS)

    def columns(self) -> tuple[list[Names], list[Names]]:
        return [(feature.name,) for feature in self.encoder.features], []

    def samples(self, table: Table) -> list[Sample]:
        samples = self.encoder.samples(table)
        self.encoder.warn_of_unknown(table, samples)
        return samples

    def call(self, pins: Sequence[Pin]) -> str:
        return "pintune predict"

    def cautions(self, pins: Sequence[Pin], *, exported: bool) -> list[str]:
        return [_EXPORTED] if exported else []

    def ranged(self, sample: Sample) -> dict[str, int]:
        return self.encoder.ranged(sample)

    def vectors(self, samples: Sequence[Sample]) -> Tensor:
        return self.encoder.encode(samples, float64)

    def resize(self, names: Sequence[str]) -> None:
        weights = self.network.resized(self.module.state_dict(), len(self.head.names), len(names))
        device = next(self.module.parameters()).device
        self.module = self.network.build(self.encoder.size, len(names)).eval().to(device)
        self.module.load_state_dict(weights)
