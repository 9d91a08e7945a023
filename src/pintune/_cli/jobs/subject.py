"""A model as a command sees it: with its ledger, and with the way to read files for it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

from pintune._cli.formats.cells import quoted
from pintune._cli.formats.export import unguarded
from pintune._cli.formats.pictures import list_pictures
from pintune._cli.formats.pins import Answer, Pin, Sample
from pintune._cli.formats.reading import read_table
from pintune._cli.formats.table import Dialect, Names, Table, Wanted, preferring
from pintune._cli.integrations.checkpoint import Checkpoint
from pintune._cli.integrations.loading import load_checkpoint
from pintune._cli.integrations.options import Options
from pintune._cli.store.folder import has_ledger, read_ledger
from pintune._cli.store.ledger import Ledger

_ADVICE = {
    "text": "Name the columns with --text-column, --pair-column and --label-column.",
    "image": "Name the columns with --image-column and --label-column.",
    "prompt": "Name the columns with --text-column and --label-column.",
    "table": "If it has no header row, pass --no-header.",
}


@dataclass(frozen=True)
class Settings:
    """What the user said on this command line, and how to tell them something in return."""

    options: Options = field(default_factory=Options)
    dialect: Dialect = field(default_factory=Dialect)
    device: str = "cpu"
    tell: Callable[[str], None] = lambda note: None


@dataclass(frozen=True)
class Subject:
    name: str
    checkpoint: Checkpoint
    ledger: Ledger
    """An empty one, for a model that has none."""
    settings: Settings
    options: Options
    """The flags, and where there are none, what the ledger remembers."""

    @classmethod
    def open(cls, name: str, settings: Settings, ledger: Ledger | None = None) -> "Subject":
        """``ledger`` takes the place of the model's own."""
        if ledger is None and has_ledger(name):
            ledger = read_ledger(name)
        checkpoint = load_checkpoint(name, settings.device)
        ledger = ledger or Ledger(checkpoint.encoder.kind)
        return cls(name, checkpoint, ledger, settings, settings.options).informed_by(ledger)

    def informed_by(self, ledger: Ledger) -> "Subject":
        """Ready to be held to the pins of ``ledger``, whose options fill the gaps in its own."""
        kind = self.checkpoint.encoder.kind
        if ledger.kind != kind:
            raise ValueError(f"{self.name} takes {kind} inputs, but the pins are on {ledger.kind}s")
        gaps = [f.name for f in fields(Options) if getattr(self.options, f.name) is None]
        options = replace(self.options, **{name: ledger.options.get(name) for name in gaps})
        return replace(self, options=options)

    def remembering(self, pins: Sequence[Pin]) -> Ledger:
        """The ledger with today's options, for a round that adds ``pins``."""
        options = {key: value for key, value in asdict(self.options).items() if value is not None}
        options.pop("end", None)  # It is about one file of fixes, and stays with their pins.
        if self.ledger.kind == "text" and all("text_pair" in pin.sample.inputs for pin in pins):
            options.setdefault("pair_column", "text_pair")
        return replace(self.ledger, options=options)

    @property
    def label_names(self) -> Names:
        return preferring(self.options.label_column, self.checkpoint.encoder.label_column)

    def table(self, name: str, *, labelled: bool = False, main: bool = True) -> Table:
        """A file, or a folder of images.

        A command's ``main`` file must have the columns that flags name, so that a slip in a flag
        is noticed. Other files may use the usual names instead.
        """
        encoder, flags = self.checkpoint.encoder, self.settings.options
        required, optional = encoder.columns(self.options)
        if encoder.kind == "image" and Path(name).is_dir():
            table = list_pictures(Path(name), required[0][0], self.label_names[0])
            if labelled and len(table.columns) == 1:
                raise ValueError(f"{name}: put each image in a subfolder named after its label")
            return table
        (required if labelled else optional).append(self.label_names)
        if main:
            named = {flags.text_column, flags.pair_column, flags.image_column, flags.label_column}
            required = [names[:1] if names[0] in named else names for names in required]
        wanted = Wanted(required, optional, advice=_ADVICE[encoder.kind])
        dialect = replace(self.settings.dialect, header=self.options.header is not False)
        return read_table(name, wanted, dialect)

    def samples(self, table: Table) -> list[Sample]:
        encoder = self.checkpoint.encoder
        samples = encoder.samples(unguarded(table), self.options)
        for remark in encoder.remarks(samples):
            self.settings.tell(f"{table.name}, {remark}")
        return samples

    def answers(self, table: Table) -> list[Answer | None]:
        position = table.find(self.label_names)
        if position is None:
            return [None] * len(table.rows)
        return self.checkpoint.task.read(unguarded(table), position, self.options)

    def stated_pins(self, table: Table) -> list[Pin]:
        """One for each row, which must have an answer."""
        pins = []
        for sample, answer in zip(self.samples(table), self.answers(table), strict=True):
            if answer is None:
                column = quoted(table.columns[table.position(self.label_names)])
                place = table.where(sample.row) if sample.row else sample
                raise ValueError(f"{place}: no answer in column {column}")
            pins.append(Pin(sample, answer))
        return pins
