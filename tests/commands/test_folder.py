"""No command deletes or overwrites a file that it did not write, and a finished job writes nothing."""

import json
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlhf
from rlhf.cli import main
from rlhf.errors import Interrupted, UserError
from rlhf.runtime.folder import RunFolder
from tests import tiny


def times(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def put(folder, name, text="mine"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("a") as file:
        file.write(text)
    return {folder / name: (folder / name).read_bytes()}


def assert_unchanged(contents):
    assert {path: path.read_bytes() for path in contents} == contents


def test_a_finished_chain_writes_nothing_and_more_steps_keep_the_users_files(chain):
    out = rlhf.run(**chain).out
    mine = put(out, "model/model.gguf") | put(out, "model/README.md") | put(out, "rl/model/notes.txt")
    before, weights = times(out), tiny.weights(out)
    rlhf.run(**chain)
    assert times(out) == before
    rlhf.run(**chain | {"rl": chain["rl"] | {"steps": 4}})
    assert_unchanged(mine)
    assert any(not weight.equal(weights[name]) for name, weight in tiny.weights(out).items())
    assert "steps: 4" in (out / "model" / "README.new.md").read_text() and not (out / "model" / "notes.txt").exists()


def test_more_steps_keep_added_files_and_edited_notes_and_say_so(jobs, tmp_path, capsys):
    rlhf.sft(**jobs["sft"], keep_checkpoints=1, out=tmp_path)
    names = ("model/model.gguf", "model/README.md", "adapter/x/y", "checkpoints/step-00000003/notes")
    mine = {path: text for name in names for path, text in put(tmp_path, name).items()}
    mine |= put(tmp_path, "config.yaml", "# my remark\n")
    assert rlhf.sft(**jobs["sft"] | {"steps": 4}, keep_checkpoints=1, out=tmp_path).summary["steps"] == 4
    assert_unchanged(mine)
    shown = capsys.readouterr().out
    assert "your model.gguf in model/ stayed" in shown and "model/README.new.md" in shown and "config.new.yaml" in shown


@pytest.mark.parametrize("name", ["model/generation_config.json", "metrics.jsonl"])
def test_an_edited_result_is_refused_before_any_step(jobs, name, tmp_path):
    rlhf.sft(**jobs["sft"], out=tmp_path)
    mine, steps = put(tmp_path, name, "\n"), []
    with pytest.raises(UserError, match=f"{name} has changed since rlhf wrote it"):
        rlhf.sft(**jobs["sft"] | {"steps": 4}, out=tmp_path, callbacks=[steps.append])
    assert_unchanged(mine)
    assert not steps


@pytest.mark.parametrize("name", ["model/config.json", "metrics.jsonl"])
def test_a_failed_command_gives_the_next_no_claim_to_the_users_files(rl, name, tmp_path):
    with pytest.raises(UserError, match="ZeroDivisionError"):
        rlhf.grpo(**rl | {"reward": lambda: 1 / 0}, out=tmp_path)
    mine = put(tmp_path, name)
    with pytest.raises(UserError, match="was not written by rlhf"):
        rlhf.grpo(**rl, out=tmp_path)
    assert_unchanged(mine)


def test_a_chain_refuses_another_job_in_a_stages_folder_before_it_trains(chain, scoring):
    other = rlhf.evaluate(**scoring, out=chain["out"] / "eval").out
    before = times(other)
    with pytest.raises(UserError, match="eval holds another job"):
        rlhf.run(**chain)
    assert times(other) == before and not (chain["out"] / "rl").exists()


def test_an_interrupted_extension_leaves_the_finished_result(jobs, tmp_path):
    first = rlhf.sft(**jobs["sft"], out=tmp_path)
    model = {path: path.read_bytes() for path in first.model.iterdir()}
    with pytest.raises(Interrupted):
        rlhf.sft(**jobs["sft"] | {"steps": 9}, out=tmp_path, callbacks=[lambda _: signal.raise_signal(signal.SIGINT)])
    assert json.loads((tmp_path / "run.json").read_text())["finished"]["summary"] == first.summary
    assert rlhf.sft(**jobs["sft"], out=tmp_path) == first
    assert_unchanged(model)


def test_a_kill_while_results_take_their_places_leaves_no_finished_job_and_no_obstacle(jobs, tmp_path):
    rlhf.sft(**jobs["sft"], out=tmp_path)
    replace, longer = Path.replace, jobs["sft"] | {"steps": 4, "out": tmp_path}

    def die_halfway(path, target):
        if target == tmp_path / "model" / "rlhf_lineage.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with (
        mock.patch.object(Path, "replace", die_halfway),
        mock.patch.object(RunFolder, "_seal_logs"),
        pytest.raises(KeyboardInterrupt),
    ):
        rlhf.sft(**longer)
    with pytest.raises(UserError, match="already at step 4"):
        rlhf.sft(**jobs["sft"], out=tmp_path)
    assert rlhf.sft(**longer).summary["steps"] == 4


def test_a_deleted_model_is_exported_again(jobs, tmp_path):
    rlhf.sft(**jobs["sft"], out=tmp_path)
    weights = (path := tmp_path / "model" / "model.safetensors").read_bytes()
    path.unlink()
    rlhf.sft(**jobs["sft"], out=tmp_path)
    assert path.read_bytes() == weights


faults = []  # what the next calls of `fickle` do


def fickle(completions):
    match faults and faults.pop():
        case "raise":
            raise ValueError
        case "exit":
            sys.exit(0)
        case "SIGTERM" | "SIGHUP" as name:
            signal.raise_signal(getattr(signal, name))
    return [sum(map(ord, text)) % 7 for text in completions]


NAMES = [
    *("model/model.gguf", "model/README.md", "model/config.json", "adapter/notes", "checkpoints/notes", "notes"),
    *("config.yaml", "metrics.jsonl", "report.html", "scores.jsonl", "rl/model/README.md", "eval/report.json"),
]
PRODUCTS = {"sft": "model/model.safetensors", "grpo": "model/model.safetensors", "score": "scores.jsonl"}
PRODUCTS |= {"eval": "report.html", "run": "model/model.safetensors"}
FAULTS = st.sampled_from([None, None, None, "raise", "exit", "SIGTERM", "SIGHUP"])
# A turn is a file that the user writes, if any, and then a command: the sequence's own or another.
TURNS = st.tuples(
    st.none() | st.sampled_from(NAMES),
    st.sampled_from([None] * 9 + [*PRODUCTS]),
    st.integers(0, 1),
    FAULTS,
    st.integers(0, 2),
)


@settings(max_examples=25)
@given(usual=st.sampled_from([*PRODUCTS]), turns=st.lists(TURNS, min_size=3, max_size=5))
def test_no_sequence_of_commands_changes_a_users_file_or_succeeds_without_its_result(
    jobs, rl, files, tmp_path_factory, usual, turns
):
    out, mine, steps = tmp_path_factory.mktemp("sequence"), {}, 2
    (recipe := out / "recipe.yaml").write_text("rl: {}")
    reward = {"reward": f"{__name__}:fickle"}
    sampling = {name: rl[name] for name in ("model", "data", "max_new_tokens")} | reward
    for name, other, more_steps, fault, calls_before in turns:
        mine |= put(out, name, "\n") if name else {}
        command, steps = other or usual, steps + more_steps
        flags = {
            "sft": jobs["sft"] | {"steps": steps, "held_out": 0},
            "grpo": sampling | {"steps": steps, "held_out": 0},
            "score": reward | {"data": files["demonstrations"]},
            "eval": sampling | {"reference": rl["model"], "max_prompts": 2},
            "run": {f"rl.{key}": value for key, value in (sampling | {"steps": steps, "held_out": 0}).items()}
            | {"config": recipe, "model": rl["model"], "eval.max_prompts": 2},
        }[command]
        faults[:] = [fault, *[None] * calls_before]
        # Drawing the pages would take most of the time.
        with mock.patch("rlhf.evaluation.plots.tradeoffs"), mock.patch("rlhf.evaluation.report.training_curves"):
            status = main([command, *tiny.flags(flags | {"out": out})])
        assert_unchanged(mine)
        if status == 0:
            record = json.loads((out / "run.json").read_text())
            assert record["identity"]["command"] == command.replace("grpo", "rl") and record["finished"]
            assert (out / PRODUCTS[command]).stat().st_size > 100
            if "model" in PRODUCTS[command]:
                summary = record["finished"]["summary"]
                assert summary.get("rl", summary)["steps"] == steps
