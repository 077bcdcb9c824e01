"""However a run is stopped, it loses at most the step in progress. Exit status 0 means that it finished."""

import asyncio
import contextlib
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rlhf
from rlhf.cli import main
from rlhf.errors import Interrupted, UserError
from rlhf.runs import trainer
from rlhf.train import atomic
from rlhf.train.update import Updater
from tests import tiny


def saved(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("checkpoints/step-*"))]


def reward_that(action, call=3):
    calls = []

    def reward(completion_ids):
        calls.append(1)
        if len(calls) == call:
            action()
        return [ids[0] / 100 for ids in completion_ids]

    return reward


@pytest.fixture(scope="module")
def unbroken(rl, tmp_path_factory):
    return rlhf.ppo(**rl | {"reward": reward_that(lambda: None)}, out=tmp_path_factory.mktemp("unbroken")).out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_last_finished_step_without_waiting_for_the_next(rl, unbroken, number, tmp_path):
    before, went_on = signal.getsignal(number), []
    reward = reward_that(lambda: (signal.raise_signal(number), went_on.append(1)))
    with pytest.raises(Interrupted, match="Step 2 is saved") as stop:
        rlhf.ppo(**rl | {"reward": reward}, out=tmp_path)
    assert (saved(tmp_path), stop.value.signal, went_on) == ([2], number, [])
    assert signal.getsignal(number) is before
    rlhf.ppo(**rl | {"reward": reward}, out=tmp_path)
    tiny.assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize(("largest_copy", "step"), [(2**30, 1), (0, 2)])
def test_a_signal_between_a_steps_updates_undoes_it_or_lets_it_end(
    rl, unbroken, largest_copy, step, tmp_path, monkeypatch
):
    accumulate, calls = Updater.accumulate, []

    def interrupted(self, terms):
        calls.append(1)
        if len(calls) == 4:  # the second minibatch of the second step
            signal.raise_signal(signal.SIGTERM)
        return accumulate(self, terms)

    monkeypatch.setattr(Updater, "accumulate", interrupted)
    monkeypatch.setattr(atomic, "_LARGEST_COPY", largest_copy)
    settings = rl | {"reward": reward_that(lambda: None), "out": tmp_path}
    with pytest.raises(Interrupted):
        rlhf.ppo(**settings)
    assert saved(tmp_path) == [step]
    rlhf.ppo(**settings)
    tiny.assert_identical(tmp_path, unbroken)


def test_a_second_ctrl_c_does_not_stop_the_save(rl, tmp_path, monkeypatch):
    save = trainer.save_checkpoint
    monkeypatch.setattr(trainer, "save_checkpoint", lambda *given: signal.raise_signal(signal.SIGINT) or save(*given))
    monkeypatch.setattr("rlhf.runtime.signals._ECHO_SECONDS", -1)
    with pytest.raises(Interrupted, match="Step 2 is saved"):
        rlhf.grpo(**rl | {"reward": reward_that(lambda: signal.raise_signal(signal.SIGINT))}, out=tmp_path)
    assert saved(tmp_path) == [2]


def test_a_reward_that_swallows_the_signal_neither_goes_on_nor_counts(rl, tmp_path):
    def swallow():
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        rlhf.grpo(**rl | {"reward": reward_that(swallow)}, out=tmp_path)
    assert saved(tmp_path) == [2]


def test_a_signal_that_is_ignored_as_under_nohup_stays_ignored(rl, tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        result = rlhf.grpo(**rl | {"reward": reward_that(lambda: signal.raise_signal(signal.SIGHUP))}, out=tmp_path)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert result.summary["steps"] == 3


def test_a_callbacks_exception_and_leaving_the_block_save_the_step(rl, tmp_path):
    with pytest.raises(ZeroDivisionError):
        rlhf.grpo(**rl, out=tmp_path, callbacks=[lambda metrics: 1 / 0])
    assert saved(tmp_path) == [1]
    with rlhf.online(**rl, out=tmp_path) as job:
        assert job.step()["step"] == 2
    assert saved(tmp_path) == [1, 2]


def test_checkpoints_are_also_made_by_time(jobs, tmp_path):
    for name, minutes in {"often": 1e-9, "seldom": 1e9}.items():
        rlhf.sft(**jobs["sft"], save_minutes=minutes, keep_checkpoints=9, out=tmp_path / name)
    assert (saved(tmp_path / "often"), saved(tmp_path / "seldom")) == ([1, 2, 3], [3])


def test_ctrl_c_that_also_ends_the_pipes_reader_saves_every_logged_step(rl, tmp_path):
    line = [sys.executable, "-m", "rlhf", "grpo", *tiny.flags(rl | {"steps": 10**5, "out": tmp_path})]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        next(each for each in process.stdout if b"1/100000" in each)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert saved(tmp_path)[-1] >= len(tiny.metrics(tmp_path)) > 0


EXITS = {
    "plain": "def f(prompts): sys.exit(0)",
    "async": "async def f(prompts): sys.exit(0)",
    "task": "async def g(): sys.exit(0)\nasync def f(prompts): return await asyncio.gather(g())",
    "generator": "def f(prompts): yield sys.exit(0)",
    "import": "sys.exit(0)",
}


@pytest.mark.parametrize("code", EXITS.values(), ids=EXITS)
def test_a_reward_that_exits_is_an_error(files, code, tmp_path, capsys):
    (tmp_path / "r.py").write_text(f"import asyncio, sys\n{code}")
    flags = {"reward": f"{tmp_path}/r.py:f", "data": files["demonstrations"], "reward_timeout": 60, "out": tmp_path}
    assert main(["score", *tiny.flags(flags)]) == 1
    assert "SystemExit" in capsys.readouterr().err


def sleeps():
    time.sleep(1000)


def backtracks():
    re.match(r"(a+)+$", "a" * 99 + "b")


def cancels_the_alarm_and_catches_errors():
    signal.alarm(0)
    while True:
        with contextlib.suppress(Exception):
            time.sleep(1000)


@pytest.mark.parametrize("hang", [sleeps, backtracks, cancels_the_alarm_and_catches_errors])
def test_a_reward_that_hangs_stops_the_run_with_its_state_saved(rl, hang, tmp_path):
    with pytest.raises(UserError, match=r"(?s)no scores in 0.5 s.*reward_timeout.*Step 2 is saved"):
        rlhf.grpo(**rl | {"reward": reward_that(hang)}, reward_timeout=0.5, out=tmp_path)


def test_the_time_limit_holds_for_async_rewards_and_outside_the_main_thread(files, tmp_path):
    async def waits(prompts):
        await asyncio.Event().wait()

    settings = {"data": files["demonstrations"], "reward_timeout": 0.1, "out": tmp_path}
    with pytest.raises(UserError, match="no scores"):
        rlhf.score(reward=waits, **settings)
    with ThreadPoolExecutor() as pool, pytest.raises(UserError, match="no scores"):
        pool.submit(rlhf.score, reward=lambda: threading.Event().wait(), **settings).result()


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "dapo"])
def test_a_constant_reward_stops_the_run_early_and_leaves_the_folder_to_a_better_one(rl, algorithm, tmp_path):
    def by_prompt(prompts):
        return [*map(len, prompts)]

    settings = rl | {"algorithm": algorithm, "prompts_per_step": 9, "out": tmp_path}
    for steps, last in ((5, 5), (1000, 10)):
        with (
            pytest.raises(
                UserError, match=f"by_prompt gave all completions of a prompt the same score, in each of {last} "
            ),
            rlhf.online(**settings | {"reward": by_prompt, "steps": steps}) as job,
        ):
            job.run()
        assert not (tmp_path / "model").exists()
    with rlhf.online(**settings) as job:
        assert job.run().model.exists()


def test_a_trial_with_a_constant_reward_says_that_it_taught_nothing(rl, tmp_path, capsys):
    rlhf.grpo(**rl | {"reward": lambda prompts: [0] * len(prompts)}, out=tmp_path)
    assert "the reward never varied" in capsys.readouterr().out.splitlines()[-1]


def test_a_part_that_never_varies_and_replies_that_never_stop_are_named(rl, model, tmp_path, capsys):
    def flat(prompts):
        return [1] * len(prompts)

    result = rlhf.grpo(**rl | {"reward": [rl["reward"], flat], "model": model()}, out=tmp_path / "flat")
    shown = capsys.readouterr().out
    assert result.summary["never_varied"] == ["reward/flat"] and "reward/flat has given all completions" in shown
    assert shown.count("were cut off at max_new_tokens (8)") == 1
    rlhf.grpo(**rl, out=tmp_path / "sound")
    assert not re.search("were cut|same score", capsys.readouterr().out)


def test_a_chain_leaves_out_stages_whose_results_a_flag_replaced(chain, files):
    stages = {"sft": {"data": files["demonstrations"]}, "reward": {"steps": 1}}
    stages["pairs"] = {"data": files["prompts"], "reward": files["reward"]}
    result = rlhf.run(**chain | stages | {"rl": chain["rl"] | {"model": chain["model"]}})
    assert list(result.summary) == ["rl", "eval"] and not (result.out / "sft").exists()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("column", "needs the column solution"), ("label", "several labels"), ("policy", "not a reward model")],
)
def test_a_chain_tries_its_judge_before_it_trains(chain, model, fault, cause):
    judges = {"column": lambda solution: [], "label": model("bert", labels=["a", "b"]), "policy": model()}
    with pytest.raises(UserError, match=cause):
        rlhf.run(**chain | {"eval": {"judge": judges[fault]}})
    assert not chain["out"].exists()
