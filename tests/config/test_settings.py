import pytest
import yaml

import rlhf
from rlhf.cli import parse
from rlhf.config.chain import as_config, plan
from rlhf.config.commands import COMMANDS
from rlhf.config.files import read_config, recipes
from rlhf.config.schema import OnlineSettings, SFTSettings
from rlhf.config.validation import overridden, plain, validate
from rlhf.errors import UserError

BASE = {"model": "m", "reward": "r", "data": "d", "out": "o"}


@pytest.mark.parametrize("name", recipes())
def test_every_shipped_recipe_passes_its_checks_and_can_be_copied_out(name, tmp_path):
    copy = rlhf.api.recipe(name=name, out=tmp_path)
    values = read_config(copy)
    stages = plan(values, {})[1].values() if "rl" in values else [validate(OnlineSettings, values)]
    local = [file for each in stages for file in each.data if file.endswith(".jsonl") and "runs" not in file]
    assert all(path.startswith(str(tmp_path.resolve())) for path in local)
    copy.write_text("edited")
    with pytest.raises(UserError, match="differs"):
        rlhf.api.recipe(name=name, out=tmp_path)


@pytest.mark.parametrize(
    "setting",
    [
        {"gae_lambda": 0.5},
        {"critic": "separate"},
        {"clip_high": 0.3},
        {"target_kl": 0.1},
        {"sft_coef": 1},
        {"judge_label": "x"},
        {"kl_coef": 0, "kl_placement": "k3_loss"},
        {"held_out": 0, "eval_every": 5},
    ],
)
def test_a_setting_that_would_change_nothing_is_refused(setting):
    with pytest.raises(UserError, match=f"{[*setting][-1]} would have no effect"):
        validate(OnlineSettings, BASE | setting)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"kl_coeff": 1}, r"unknown setting kl_coeff \(did you mean kl_coef\?\)"),
        ({"steps": 0}, "steps is 0"),
        ({"temperature": "nan"}, "temperature is 'nan'"),
        ({"samples_per_prompt": 1}, "samples_per_prompt must be 2"),
        ({"reward_weight": [1, 2]}, "2 values for 1 rewards"),
        ({"ratio": "sequence"}, "needs the reduction 'sequence'"),
        ({"algorithm": "sac"}, "algorithm is 'sac'"),
    ],
)
def test_a_bad_setting_is_named(setting, cause):
    with pytest.raises(UserError, match=cause):
        validate(OnlineSettings, BASE | setting)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "dapo", "gspo"])
def test_resolved_settings_read_back_the_same(algorithm):
    settings = validate(OnlineSettings, BASE | {"algorithm": algorithm, "lora_rank": "0"})
    assert validate(OnlineSettings, yaml.safe_load(yaml.safe_dump(plain(settings)))) == settings
    assert settings.learning_rate == OnlineSettings.LEARNING_RATES[1]


@pytest.mark.parametrize("other", ["ppo", "dapo", "rloo"])
def test_a_saved_config_whose_algorithm_was_edited_is_not_run_as_the_old_one(other):
    saved = plain(validate(OnlineSettings, BASE))
    with pytest.raises(UserError, match=f"algorithm is {other}, but .* grpo's"):
        overridden(OnlineSettings, saved | {"algorithm": other}, {})


def test_settings_that_add_up_to_another_preset_are_saved_under_its_name():
    settings = validate(OnlineSettings, BASE | {"advantage_scale": "none", "reduction": "constant"})
    again = validate(OnlineSettings, overridden(OnlineSettings, plain(settings), {}))
    assert (again.algorithm, again.choices) == ("dr_grpo", settings.choices)


def test_a_config_as_people_type_it_reads_like_a_clean_one(tmp_path):
    (tmp_path / "d.jsonl").touch()
    (tmp_path / "c.yaml").write_bytes("\ufeff# mine\r\nLearning-Rate: 1e-4\r\n\r\ndata: d.jsonl\r\n".encode())
    settings = validate(OnlineSettings, BASE | read_config(tmp_path / "c.yaml"))
    assert (settings.learning_rate, settings.data) == (1e-4, [str((tmp_path / "d.jsonl").resolve())])


@pytest.mark.parametrize(
    ("text", "cause"),
    [("steps: 1\nSteps: 2", "line 2: steps is set twice"), ("a: [", "line 1"), ("- a", "must hold settings")],
)
def test_a_malformed_config_names_its_line(text, cause, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_config(tmp_path / "c.yaml")


def test_a_flag_undoes_the_rate_that_a_saved_config_implied_but_not_a_typed_one():
    saved, typed = plain(validate(OnlineSettings, BASE)), BASE | {"learning_rate": OnlineSettings.LEARNING_RATES[0]}
    rates = [validate(OnlineSettings, overridden(OnlineSettings, file, {"lora_rank": 0})) for file in (saved, typed)]
    assert tuple(each.learning_rate for each in rates) == OnlineSettings.LEARNING_RATES[::-1]


@pytest.mark.parametrize("recipe", ["quickstart", "checkable", "chat"])
def test_flags_act_on_a_saved_chain_as_on_its_recipe(recipe):
    file = read_config(recipe)
    for flags in ({}, {"model": "other", "out": "new", "rl": {"data": "mine", "max_new_tokens": 9}}):
        assert plan(as_config(*plan(file, {})), flags) == plan(file, flags)


def test_a_recipe_for_another_command_is_named_as_such():
    with pytest.raises(UserError, match="one for `rlhf run`"):
        rlhf.grpo("checkable")
    with pytest.raises(UserError, match="with an rl section"):
        rlhf.run("ppo")


def test_a_winners_label_may_be_a_number():
    assert validate(OnlineSettings, BASE | {"columns": {"a_wins": 1}}).columns == {"a_wins": "1"}


def test_a_recipe_that_cannot_be_copied_says_why(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write to"):
        rlhf.recipe(name="ppo", out=tmp_path / "file")


def test_steps_and_epochs_exclude_each_other_and_a_flag_for_one_replaces_the_files_other():
    file = {"model": "m", "data": "d", "out": "o", "epochs": 3}
    with pytest.raises(UserError, match="epochs would have no effect"):
        validate(SFTSettings, file | {"steps": 5})
    assert validate(SFTSettings, overridden(SFTSettings, file, {"steps": 5})).steps == 5


def test_in_a_chain_a_section_overrides_the_top_and_flags_override_both():
    file = {"model": "m", "out": "o", "steps": 5, "seed": 3, "sft": {"data": "d", "steps": 6}}
    file["rl"] = {"data": "p", "reward": "r", "temperature": 0.5}
    stages = plan(file, {})[1]
    assert (stages["sft"].steps, stages["rl"].steps, stages["eval"].seed, stages["eval"].temperature) == (6, 5, 3, 0.5)
    assert stages["rl"].model == stages["eval"].reference == f"{stages['sft'].out}/model"
    stages = plan(file, parse(["run", "--steps", "2", "--rl.steps", "9", "--algorithm", "ppo"])[1])[1]
    assert (stages["sft"].steps, stages["rl"].steps, stages["rl"].estimator) == (2, 9, "gae")
    with pytest.raises(UserError, match=r"unknown setting rl\.step "):
        plan(file, {"rl": {"step": 1}})


@pytest.mark.parametrize("command", COMMANDS)
def test_every_setting_has_a_flag_with_a_help_line(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    shown = capsys.readouterr().out
    for name, field in COMMANDS[command].settings.model_fields.items():
        if name in COMMANDS[command].hidden:
            assert f"--{name}".replace("_", "-") not in shown
        elif field.default is not None or command != "run":
            assert field.description and (field.alias or name).replace("_", "-") in shown
