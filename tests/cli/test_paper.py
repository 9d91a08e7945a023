import json
import subprocess
import sys

import pytest
import torch

from pintune._cli.main import main
from pintune._cli.paper import experiment
from pintune._cli.paper.table import records, table

SMALL = ((6, 10), (8, 10))


@pytest.fixture(scope="module")
def trial():
    return experiment.run_trial(8, 14, seed=1)


def test_every_method_starts_from_memorized_samples_and_is_measured_on_its_own_model(trial):
    assert (trial.start(trial.x[:8]) - trial.y[:8]).abs().max() <= 1e-9
    rows = records([trial])
    assert tuple(row["method"] for row in rows) == experiment.METHODS
    for row in rows:
        model = trial.outcomes[row["method"]].model
        misses = (model(trial.x) - trial.y).abs().detach()
        assert row["old_error"] == pytest.approx(misses[:8].mean().item())
        assert row["new_error"] == pytest.approx(misses[8:].mean().item())
    assert torch.cdist(trial.x, trial.x_test).min() > 0


def test_the_phases_and_the_solver_forget_far_less_than_the_penalty_method(trial):
    rows = {row["method"]: row for row in records([trial])}
    assert rows["penalty"]["new_error"] <= 2 * rows["phase3"]["new_error"]
    assert rows["phase3"]["old_error"] <= rows["penalty"]["old_error"] / 5
    assert rows["phase2"]["control_norm"] < rows["phase1"]["control_norm"]
    assert max(rows["solver"]["old_error"], rows["solver"]["new_error"]) <= 1e-9


def test_the_table_averages_seeds_and_owns_up_to_runs_that_fell_short(trial):
    rows = [
        row | {"seed": seed, "old_error": error, "converged": bool(seed)}
        for seed, error in enumerate([0.1, 0.3])
        for row in records([trial])
    ]
    line = next(line for line in table(rows).splitlines() if line.startswith("solver"))
    assert line.split()[1:4] == ["2.0e-01", "±", "1.4e-01"]
    assert line.endswith("(1 not converged)")


def test_the_command_prints_json_and_writes_its_files(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(experiment, "SPLITS", SMALL)
    state = torch.get_rng_state()
    assert main(["paper", "--json", "--seeds", "1", "--out", str(tmp_path / "new")]) == 0
    assert torch.equal(torch.get_rng_state(), state)
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((tmp_path / "new" / "runs.json").read_text())
    assert [run["split"] for run in report["runs"]] == ["6/10"] * 6 + ["8/10"] * 6
    promised = "split seed method old_error new_error test_error control_norm seconds"
    assert set(promised.split()) <= set(report["runs"][0])
    pictures = list((tmp_path / "new").glob("*.png"))
    assert len(pictures) == 6
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in pictures)


def test_the_field_the_split_and_the_steps_are_the_users(monkeypatch, capsys):
    trials, usual = [], experiment.run_trial
    monkeypatch.setattr(
        experiment, "run_trial", lambda *given: trials.append(usual(*given)) or trials[-1]
    )

    assert (
        main(["paper", "--field", "matrix", "--split", "3/5", "--steps", "6", "--seeds", "1"]) == 0
    )

    assert "3 old samples and 2 new" in capsys.readouterr().out
    assert sum(p.numel() for p in trials[0].start.parameters()) == 6 * (8 * 8 + 8)  # U and b


def test_only_the_plots_need_matplotlib(tmp_path):
    script = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "from pintune._cli.main import main\n"
        "from pintune._cli.paper import experiment\n"
        "experiment.SPLITS = ((3, 4),)\n"
        "print(main(['paper', '--seeds', '1']), main(['paper', '--out', 'plots']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"3 old samples and 1 new" in done.stdout
    assert done.stdout.split()[-2:] == [b"0", b"2"]
    assert b"needs matplotlib" in done.stderr
    assert not list(tmp_path.iterdir())


def test_bad_flags_are_refused_before_the_experiment(monkeypatch, capsys, tmp_path):
    monkeypatch.delattr(experiment, "run_experiment")
    (tmp_path / "file").touch()
    assert main(["paper", "--out", str(tmp_path / "file")]) == 2
    assert "is not a folder" in capsys.readouterr().err
    assert main(["paper", "--seeds", "0"]) == 2
    assert "--seeds must be" in capsys.readouterr().err
