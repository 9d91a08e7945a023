"""``lora=True``: a round whose change is written as an adapter."""

from dataclasses import replace

from pintune._huggingface.lora import RANKS, USUAL_RANK, Lora, Target, Unmerged, shape_of
from pintune._model.reuse import end_reuse
from pintune._notes import note
from pintune._runtimes.names import NAMED, runtime_named
from pintune._workflow.model import Model
from pintune._workflow.solving import Plan, Solution

MERGED, SHAPE = "merged", "lora"  # A runtime, and the ledger's option that marks our adapters.
VLLM_RANK = 16  # The most that it loads unless it is told otherwise.


def require_rank(rank: int | None) -> None:
    if rank not in (None, *RANKS):
        raise ValueError(f"`lora_rank=` is one of {', '.join(map(str, RANKS))}; got {rank!r}")


def begin(model: Model, plan: Plan, *, asked: bool, rank: int | None, grows: bool) -> Plan:
    """Put the merged model in the task, if this round is to factor its change.

    Any other adapter is tuned in its own parameters.
    """
    task, adapted = model.task, hasattr(model.task.module, "peft_config")
    ours = adapted and SHAPE in model.ledger.options
    if rank and not (asked or ours):
        raise ValueError("`lora_rank=` needs `lora=True`")
    if not (asked or ours):
        return plan
    if not task.adaptable:
        raise ValueError(f"`lora=True` is for models of transformers, and not for {model.name}")
    model.serve, model.adapted = [*dict.fromkeys([*model.serve, MERGED])], True
    obstacles: dict[str, object] = {"`train=True`": plan.training, "`new_label=`": grows}
    obstacles |= {"several processes": plan.options.distributed}
    obstacles |= {f"`serve={n!r}`": n != MERGED and not NAMED[n].given for n in model.serve}
    if (obstacle := next((key for key in obstacles if obstacles[key]), None)) and not adapted:
        raise ValueError(
            f"a new adapter can't be made with {obstacle}. Make it first, and add that in a "
            "further round"
        )
    if obstacle or (adapted and not ours):
        return plan
    most = rank or model.ledger.options.get(SHAPE, {}).get("most", USUAL_RANK)
    model.lora = Lora(task.module, Target.of(model.name, task.adapter_type), most)
    task.module = model.lora.module
    model.use(MERGED, Unmerged(model.lora))
    return replace(plan, options=replace(plan.options, storage=model.lora.rounding))


def suitable(model: Model) -> list[str]:
    """Of its runtimes. A whole model can't take ``merged`` over with an adapter's pins."""
    adapted = model.adapted or hasattr(model.task.module, "peft_config")
    return [name for name in model.serve if name != MERGED or adapted]


def finish(model: Model, solution: Solution) -> tuple[Solution, dict[str, object]]:
    """Put the adapter in the task. Returns what the ledger is to remember of it, too."""
    options = model.ledger.options
    if model.lora is None:
        kept = SHAPE in options and hasattr(model.task.module, "peft_config")
        return solution, {SHAPE: options[SHAPE]} if kept else {}
    end_reuse(model.task.module)
    model.task.module, patch, before = model.lora.finished()
    most = {"most": model.lora.most}
    before = options.get(SHAPE, before | most)
    model.lora = None  # With the runtime, it holds the merged weights.
    model.use(MERGED, runtime_named(MERGED))
    model.ledger = replace(model.ledger, options={**options, SHAPE: before})
    if (rank := (shape := shape_of(model.task.module))["rank"]) > VLLM_RANK:
        note(f"the adapter has rank {rank}; start vLLM with --max-lora-rank {rank}")
    return replace(solution, result=replace(solution.result, patch=patch)), {SHAPE: shape | most}
