import os

import pytest

from pintune._store.staging import staged


def test_the_folder_appears_only_at_the_end(tmp_path):
    out = tmp_path / "deep" / "out"
    with staged(out) as draft:
        (draft.model / "a").write_text("x")
        assert not out.exists()
    assert (out / "a").read_text() == "x"
    assert os.listdir(out.parent) == ["out"]


def test_an_empty_folder_may_be_the_output_and_its_files_get_the_usual_permissions(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "usual").touch()
    with staged(tmp_path / "out") as draft:
        (draft.model / "a").touch(0o600)
    assert (tmp_path / "out/a").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_an_interruption_leaves_nothing(tmp_path):
    def interrupted():
        with staged(tmp_path / "out") as draft:
            (draft.model / "a").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert os.listdir(tmp_path) == []


def test_a_second_writer_is_refused_and_does_not_disturb_the_first(tmp_path):
    with staged(tmp_path / "out") as draft:
        (draft.model / "a").touch()
        with pytest.raises(ValueError, match="another pintune command"), staged(tmp_path / "out"):
            pass
    assert os.listdir(tmp_path / "out") == ["a"]


def test_files_that_arrive_meanwhile_are_not_overwritten(tmp_path):
    def overtaken():
        with staged(tmp_path / "out"):
            (tmp_path / "out").mkdir()
            (tmp_path / "out/theirs").touch()

    with pytest.raises(OSError, match="cannot write"):
        overtaken()
    assert os.listdir(tmp_path / "out") == ["theirs"]


def test_a_link_does_not_hide_the_input(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "link").symlink_to("model")
    inputs = [str(tmp_path / "model")]
    with pytest.raises(ValueError, match="change the input"), staged(tmp_path / "link/v", inputs):
        pass
