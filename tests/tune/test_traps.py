"""Models and requests that have bitten users of other libraries."""

import copy

import pytest
import torch
from torch import nn

import pintune as pt
from pintune.control import ControlledODE
from tests.zoo import ZOO, Net, bits, flags, mlp


def refused(model, error, match, *args, **kwargs):
    before = bits(model)
    with pytest.raises(error, match=match) as caught:
        pt.tune(model, *args, **kwargs)
    assert bits(model) == before
    return caught.value


def test_a_model_in_training_mode_is_tuned_in_eval_mode_and_left_as_it_was():
    build, draw, _ = ZOO["batch norm"]
    model, x = build().train(), draw(12)
    before, statistics = flags(model), [buffer.clone() for buffer in model.buffers()]
    keep = pt.Labels.record(model, x)
    y = keep.y.clone()
    y[0] = (y[0] + 1) % 3
    pt.tune(model, pt.Labels(x[:1], y[:1]), keep)
    assert flags(model) == before
    assert all(map(torch.equal, model.buffers(), statistics))
    assert torch.equal(model.eval()(x).argmax(1), y)


def test_a_buffer_that_counts_calls_is_put_back(task):
    def run(m, x):
        m.calls += 1
        return m.inner(x)

    model = Net(run, inner=task.model)
    model.register_buffer("calls", torch.tensor(0))
    pt.tune(model, task.learn, task.keep)
    assert model.calls == 0


def test_a_model_that_is_still_random_is_refused(task):
    model = Net(lambda m, x: nn.functional.dropout(m.inner(x), 0.3), inner=task.model)
    refused(model, ValueError, "still random", task.learn, task.keep)


def test_a_model_that_mixes_its_batch_is_refused(task):
    model = Net(lambda m, x: m.inner(x - x.mean(0)), inner=task.model)
    refused(model, ValueError, "rest of the batch", task.learn, task.keep)


def test_a_model_that_overwrites_its_input_leaves_the_pins_alone(task):
    model = Net(lambda m, x: m.inner(x.mul_(2)), inner=task.model)
    pt.tune(model, task.learn, task.keep)
    assert torch.equal(task.keep.x, task.x)
    assert torch.equal(model(task.x_new.clone()).argmax(1), task.y_new)


def test_logits_that_vary_with_batch_size_hold_in_every_batch(task):
    def run(m, x):
        return m.inner(x) + torch.tensor([0.02, 0, -0.02, 0]) * torch.tensor(len(x)).log()

    model = Net(run, inner=task.model)
    for pins in pt.tune(model, task.learn, task.keep).pins:
        for size in (1, 7, 200):
            answers = torch.cat([model(part).argmax(1) for part in pins.x.split(size)])
            assert torch.equal(answers, pins.y)


def test_padding_is_not_trimmed_from_a_model_that_sees_it():
    def run(m, input_ids, attention_mask):
        return m.head(m.embed(input_ids).tanh().mean(1))

    model = Net(run, embed=nn.Embedding(30, 16), head=nn.Linear(16, 3))
    x = ZOO["padded text"][1](20)
    y = torch.randint(0, 3, (20,))
    pt.tune(model, pt.Labels(x, y))
    assert torch.equal(model(**x).argmax(1), y)


def test_the_adjoint_method_of_torchdiffeq_works():
    odeint_adjoint = pytest.importorskip("torchdiffeq").odeint_adjoint

    def run(m, x):
        times, options = torch.tensor([0.0, 1.0]), {"step_size": 0.25}
        return odeint_adjoint(m.field, x, times, method="rk4", options=options)[-1]

    model = Net(run, field=Net(lambda m, t, x: m.inner(x), inner=mlp(3, 16, 3)))
    x = torch.randn(5, 3)
    y = model(x).argmax(1)
    y[0] = (y[0] + 1) % 3
    pt.tune(model, pt.Labels(x[:1], y[:1]), pt.Labels(x[1:], y[1:]))
    assert torch.equal(model(x).argmax(1), y)


def test_a_custom_function_with_zero_derivatives_is_named(task):
    class Silent(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: torch.zeros_like(grad))

    model = Net(lambda m, x: Silent.apply(m.inner(x)), inner=task.model)
    refused(model, pt.TuningError, "gradient is zero.*Silent", task.learn, task.keep)


def test_a_compiled_model_is_tuned(task):
    model = torch.compile(task.model, backend="aot_eager")
    pt.tune(model, task.learn, task.keep)
    assert torch.equal(model(task.x_new).argmax(1), task.y_new)


def test_a_detached_model_is_refused(task):
    model = Net(lambda m, x: m.inner(x).detach(), inner=task.model)
    refused(model, pt.TuningError, "gradient is zero", task.learn, task.keep)


def test_duplicate_pins_are_harmless(task):
    pt.tune(task.model, [task.learn, task.learn[[0, 0, 1]]], [task.keep, task.keep, task.learn])
    assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)
    assert torch.equal(task.model(task.x).argmax(1), task.y)


def test_two_answers_to_learn_are_refused_with_both_rows(task):
    learn = pt.Labels(task.x_new[[0, 1, 2, 1]], [0, 1, 2, 3])
    error = refused(task.model, pt.TuningError, "learn row 1 and learn row 3", learn)
    assert isinstance(error, ValueError)
    assert error.result.status == "conflict"
    assert error.result.conflicts == [(0, 1), (0, 3)]
    assert error.result.history == ()


def test_two_stated_answers_to_keep_are_refused(task):
    keep = [task.keep, pt.Labels(task.x[9:10], (task.y[9:10] + 1) % 4)]
    refused(task.model, pt.ConflictError, r"keep\[0\] row 9 and keep\[1\] row 0", task.learn, keep)


@pytest.mark.parametrize("kind", ["labels", "outputs"])
def test_a_fix_overrides_a_recorded_pin_and_a_stated_one_only_on_request(task, kind):
    fix = pt.Labels(task.x[4:5].double().numpy(), (task.y[4:5] + 1) % 4)
    cls = pt.Labels if kind == "labels" else pt.Outputs
    recorded = cls.record(task.model, task.x[:20])
    stated = cls(task.x[:20], recorded.y)
    refused(task.model, pt.ConflictError, "learn row 0 and keep row 4.*replace=True", fix, stated)
    for keep, replace in ((recorded, False), (stated, True)):
        model = copy.deepcopy(task.model)
        result = pt.tune(model, fix, keep, replace=replace)
        assert result.replaced == [(0, 4)]
        assert "replaced: 1" in result.summary()
        assert model(task.x[4:5]).argmax() == fix.y
        assert pt.verify(model, result.pins).pins == 20


def test_inputs_are_the_same_whatever_their_padding_or_sign_of_zero():
    model = ZOO["padded text"][0]()
    short = {"input_ids": [[3, 4]], "attention_mask": [[1, 1]]}
    long = {"input_ids": [[3, 4, 9]], "attention_mask": [[1, 1, 0]]}
    refused(model, pt.ConflictError, "two answers", [pt.Labels(short, [0]), pt.Labels(long, [1])])
    zeros = pt.Labels(torch.tensor([[0.0, 1.0], [-0.0, 1.0]]), [0, 1])
    refused(mlp(2, 8, 2), pt.ConflictError, "two answers", zeros)


def test_permuted_inputs_are_not_mistaken_for_one():
    assert pt.tune(mlp(3, 8, 3), pt.Labels(torch.eye(3), [2, 0, 1])).ok


def test_more_binding_rows_than_parameters_fail_promptly_and_name_pins():
    model, x = nn.Linear(2, 1), torch.randn(30, 2)
    keep = pt.Outputs.record(model, x)
    learn = pt.Outputs(torch.ones(1, 2), [[50.0]])
    error = refused(model, pt.TuningError, "learn row 0.*3 parameters.*params=", learn, keep)
    assert error.result.status == "conflict"
    assert error.result.conflicts[0] == (0, 0)
    assert len(error.result.history) < 10


def test_an_impossible_labelling_returns_its_result_on_request():
    model = nn.Linear(2, 2)
    xor = pt.Labels([[0.0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    before = bits(model)
    result = pt.tune(model, xor, check=False)
    assert (result.ok, result.status, result.patch) == (False, "conflict", None)
    assert bits(model) == before
    model.load_state_dict(result.candidate)
    assert bits(model) != before


def test_equal_targets_for_an_invertible_model_are_named():
    model = Net(lambda m, x: x + m.shift, shift=nn.Parameter(torch.zeros(2)))
    learn = pt.Outputs(torch.eye(2), torch.ones(2, 2))
    refused(model, pt.TuningError, "equal targets.*fixed end-points", learn)


def test_dead_units_are_named():
    model = mlp(4, 8, 2, activation=nn.ReLU)
    with torch.no_grad():
        model[0].bias.fill_(-100)
    x = torch.randn(2, 4)
    learn = pt.Labels(x, 1 - model(x).argmax(1))
    refused(model, pt.TuningError, "learn row 0.*dead", learn, params="0.*")


def test_more_binding_rows_than_fit_in_memory_are_refused():
    model, x = mlp(8, 64, 4), torch.randn(100, 8)
    learn = pt.Outputs(x, torch.randn(100, 4))
    refused(model, pt.TuningError, "memory=", learn, memory=2**20)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_holds_in_its_own_dtype(task, dtype):
    model, x, x_new = task.model.to(dtype), task.x.to(dtype), task.x_new.to(dtype)
    before = flags(model)
    keep = pt.Labels.record(model, x)
    result = pt.tune(model, pt.Labels(x_new, task.y_new), keep)
    assert flags(model) == before
    assert {p.dtype for p in model.parameters()} == {dtype}
    for pins in result.pins:
        assert [int(model(row[None]).argmax()) for row in pins.x] == pins.y.tolist()
    assert result.kept >= 195


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_outputs_hold_to_their_default_tolerance(task, dtype):
    model = task.model.to(dtype)
    result = pt.tune(model, task.learn, pt.Outputs.record(model, task.x[:20]))
    assert pt.verify(model, result.pins).ok


def test_a_tolerance_finer_than_the_dtype_fails_cleanly(task):
    model = task.model.bfloat16()
    learn = pt.Outputs(task.x_new, torch.randn(5, 4), atol=1e-5)
    refused(model, pt.TuningError, "bfloat16", learn)


def test_verify_reports_what_quantising_broke(task):
    pins = pt.tune(task.model, task.learn, task.keep).pins
    with torch.no_grad():
        for parameter in task.model.parameters():
            parameter.copy_((parameter * 4).round() / 4)
    wrong = [
        (i, int(row))
        for i, part in enumerate(pins)
        for row in (task.model(part.x).argmax(1) != part.y).nonzero()
    ]
    assert wrong
    assert pt.verify(task.model, pins).broken == wrong


def test_an_edit_survives_saving_and_reloading(task, tmp_path):
    from safetensors.torch import load_file, save_file

    pt.save_pins(pt.tune(task.model, task.learn, task.keep).pins, tmp_path / "pins")
    save_file(task.model.state_dict(), tmp_path / "model")
    fresh = mlp(8, 48, 4)
    fresh.load_state_dict(load_file(tmp_path / "model"))
    assert pt.verify(fresh, pt.load_pins(tmp_path / "pins")).ok


def test_a_step_that_blows_up_is_rejected():
    model = Net(lambda m, x: (x @ m.w).exp().exp(), w=nn.Parameter(torch.zeros(3, 1)))
    x = torch.ones(1, 3)
    pt.tune(model, pt.Outputs(x, [[500.0]], atol=0.01))
    assert abs(model(x) - 500) <= 0.01


def test_a_blow_up_on_a_pin_outside_the_working_set_is_undone():
    model = Net(lambda m, x: (1 - x @ m.w).log() + 3, w=nn.Parameter(torch.zeros(2, 1)))
    learn = pt.Outputs([[1.0, 1.0]], [[2.0]], atol=0.01)
    result = pt.tune(model, learn, pt.Labels([[50.0, 0.0]], [1]), metric="euclidean")
    assert pt.verify(model, result.pins).pins == 2
    assert model(torch.tensor([[50.0, 0.0]])) > 0


def test_a_flow_that_blows_up_names_the_row():
    model = ControlledODE(2, 1, state_dim=4, steps=3)
    x = torch.tensor([[0.0, 1.0], [1e30, 1e30]])
    learn = pt.Outputs(x, [[0.0], [1.0]])
    refused(model, ValueError, "infinite for learn row 1", learn, forward=lambda m, x: m(x * x))


def test_nan_in_the_weights_is_named(task):
    with torch.no_grad():
        task.model[2].bias[1] = torch.nan
    refused(task.model, ValueError, "2.bias holds NaN", task.learn)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_interruption_at_any_call_restores_the_model(task, error, dtype, monkeypatch):
    monkeypatch.setattr("pintune._pins.verdict.TIGHTEST_IN_HALF", 8)  # More calls are all alike.
    model, calls = task.model.to(dtype), []

    def forward(model, x):
        calls.append(None)
        if len(calls) == limit:
            raise error
        return model(x.to(model[0].weight.dtype))

    limit = 0
    pt.tune(copy.deepcopy(model), task.learn, task.keep, forward=forward, holdout=task.keep)
    total = len(calls)
    for limit in [*range(1, total, 3), total]:  # noqa: B007
        calls.clear()
        refused(model, error, None, task.learn, task.keep, forward=forward, holdout=task.keep)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": ["0.*", "head.*"]}, r"'head\.\*' matches no parameter"),
        ({"params": []}, "glob patterns"),
        ({"metric": "fisher"}, "`metric=` must be"),
        ({"headroom": -1}, "headroom"),
        ({"memory": 2}, "memory is in bytes"),
        ({"memory": "2GiB"}, "memory is in bytes"),
        ({"keep": (torch.ones(2, 8), [0, 1])}, "keep takes a set of pins"),
        ({"keep": pt.Labels(torch.ones(2, 7), [0, 1])}, r"keep: .*shape \(2, 7\)"),
        ({"keep": pt.Labels(torch.ones(2, 8), [0, 4])}, "keep: y has 4 in row 1.*unknown class"),
        ({"keep": pt.Labels(torch.ones(2, 8), torch.ones(2, 3))}, r"y has shape \(2, 3\)"),
        ({"keep": pt.Outputs(torch.ones(2, 8), torch.ones(2))}, r"outputs have shape \(2, 4\)"),
        ({"holdout": pt.Labels(torch.ones(1, 8), [9])}, "holdout: y has 9"),
        ({"reference": torch.ones(3, 2)}, "reference: the model can't run"),
        ({"forward": lambda m, x: (m(x),)}, "returned a tuple.*forward="),
        ({"forward": lambda m, x: m(x).argmax(1)}, "not logits"),
        ({"forward": lambda m, x: m(x).T}, "samples first"),
    ],
)
def test_bad_input_names_its_cause(task, options, message):
    refused(task.model, ValueError, message, task.learn, **options)


def test_an_unknown_token_names_its_row():
    build, draw, _ = ZOO["embedding"]
    x = draw(50)
    x[17, 2] = 99
    refused(build(), ValueError, "row 17", pt.Labels(x, torch.zeros(50)))


def test_parameters_that_only_share_memory_are_refused():
    model = mlp(4, 4, 4)
    model[2].weight.data = model[0].weight.data
    refused(model, ValueError, "shares its memory", pt.Labels(torch.ones(1, 4), [0]))


def test_an_embedding_that_renormalises_itself_is_put_back():
    model = nn.Sequential(nn.Embedding(9, 6, max_norm=0.5), nn.Linear(6, 3))
    before, pins = model[0].weight.detach().clone(), pt.Labels(torch.arange(9), [0, 1, 2] * 3)
    assert not pt.tune(model, pins, params="1.bias", check=False).ok
    assert torch.equal(model[0].weight, before)


def test_another_default_device_is_named(task):
    with torch.device("meta"), pytest.raises(ValueError, match="default device"):
        pt.verify(task.model, task.keep)
