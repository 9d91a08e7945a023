"""The runtime of regions. Their slack is positive only where there is a proof."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pintune._files import digest
from pintune._model.evaluator import Evaluator
from pintune._model.snapshot import tensors_of
from pintune._regions.proofs.proving import prove
from pintune._runtimes.base import Runtime
from pintune._runtimes.proof import Proof

CALL = "every input in each region, by a proof that allows for float32's rounding"
UNKNOWN, FAILED = -1e-12, -1e-9  # The slack of an unknown region, and the most of a broken one.


class Prover(Runtime):
    """Of one evaluator. It remembers its proofs for as long as the weights stay the same."""

    batches = False

    def __init__(self) -> None:
        self._weights, self._proofs = "", dict[int, Proof]()

    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        regions: Any = evaluator.readout
        if (weights := digest(tensors_of(evaluator.call.model))) != self._weights:
            self._weights, self._proofs = weights, {}
        subject, network = regions._subject(evaluator), None
        for at, row in enumerate(rows.tolist()):
            if row not in self._proofs:
                network = network or subject.network()
                subject.require_faithful(network, regions._samples(row))
                claim = regions._claim(row, network)
                proof = prove(subject, network, claim)
                # It was made for other weights, and a box that had a cut too many keeps it.
                if proof.status == "unknown" and claim.partition:
                    proof = prove(subject, network, replace(claim, partition=""))
                if proof.status == "proved":
                    regions._remember(row, proof.partition)
                self._proofs[row] = proof
            yield torch.tensor([at]), torch.tensor([_slack(self._proofs[row])], dtype=torch.float64)

    def proofs(self, evaluator: Evaluator) -> Mapping[int, Proof]:
        return self._proofs

    def calls(self, evaluator: Evaluator) -> list[str]:
        return [CALL]


def _slack(proof: Proof) -> float:
    if proof.margin is None:
        return UNKNOWN
    return proof.margin if proof.status == "proved" else min(proof.margin, FAILED)
