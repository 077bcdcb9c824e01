"""`rlhf sanity` must pass on the real code, and fail on planted faults."""

import pytest
import torch.nn.functional as F

from rlhf.cli import main
from rlhf.core import advantages
from rlhf.sanity_checks import classic, language, text_grid
from rlhf.train import online


@pytest.fixture
def brief(monkeypatch):
    """Leaves out the learners that a fault does not touch."""
    monkeypatch.setattr(classic, "grid_learners", lambda *_: ())
    monkeypatch.setattr(text_grid, "checks", lambda seed, full: ())
    monkeypatch.setattr(language, "optima", lambda seed: [language.reaches_optimum("ppo", seed)])


def test_every_check_passes_and_plots_are_saved(tmp_path, capsys):
    assert main(["sanity", "--out", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert shown.count("Tiny LM") == 4 and shown.count("Text grid") == 3 and "MISS" not in shown and "→" in shown
    assert {path.name for path in tmp_path.iterdir()} == {"grid_values.png", "grid_learning.png"}


def test_plots_never_replace_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(classic, "grid_learners", lambda *_: ())
    monkeypatch.setattr(text_grid, "checks", lambda seed, full: ())
    monkeypatch.setattr(language, "optima", lambda seed: ())
    (tmp_path / "grid_values.png").write_text("mine")
    assert [main(["sanity", "--out", str(tmp_path)]) for _ in range(2)] == [0, 0]
    assert {path.name for path in tmp_path.iterdir()} == {"grid_values.png", "grid_values-2.png"}
    assert (tmp_path / "grid_values.png").read_text() == "mine"


def test_a_flipped_kl_sign_is_caught(brief, monkeypatch, capsys):
    assign = online.assign_credit
    monkeypatch.setattr(online, "assign_credit", lambda batch, algorithm, coef: assign(batch, algorithm, -coef))
    assert main(["sanity"]) == 1
    assert "Tiny LM, ppo" in capsys.readouterr().err


def test_an_off_by_one_in_gae_is_caught(brief, monkeypatch, capsys):
    sums = advantages.discounted_sums
    monkeypatch.setattr(advantages, "discounted_sums", lambda x, *rest: sums(F.pad(x[:, 1:], (0, 1)), *rest))
    assert main(["sanity"]) == 1
    assert "GAE" in capsys.readouterr().err
