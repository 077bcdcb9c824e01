import asyncio
import math
import shutil

import pytest
import torch
import trl.rewards
from transformers import AutoModelForSequenceClassification

import rlhf
from rlhf.data import Prompt
from rlhf.errors import UserError
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import WeightedReward
from tests import tiny

RAW, CHAT = Prompt("It is", {"answer": "4"}), Prompt([{"role": "user", "content": "Hi"}])
REPLIES = [Completion(RAW, " good", (1, 2)), Completion(RAW, " bad", (3,))]


def totals(specs, completions=REPLIES, **options):
    return [score.total for score in WeightedReward.load(specs, tiny.compute(), **options)(completions)]


def test_a_function_gets_trls_arguments_and_cannot_edit_the_data():
    calls = []

    def spy(**arguments):
        del arguments["log_extra"], arguments["log_metric"]
        calls.append(repr(arguments))
        arguments["prompts"][1].clear()
        return [0, 1]

    totals([spy], [REPLIES[0], Completion(CHAT, "Yo", (7,))], columns=["answer"])
    expected = {
        "prompts": ["It is", [{"role": "user", "content": "Hi"}]],
        "completions": [" good", [{"role": "assistant", "content": "Yo"}]],
        "completion_ids": [[1, 2], [7]],
        "answer": ["4", None],
    }
    assert calls == [repr(expected)]
    assert CHAT.content


def test_a_function_gets_the_episodes_messages_and_its_very_environment():
    messages, environment = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "b"}], object()

    def spy(completions, environments):
        return [completions == [messages] and environments[0] is environment]

    assert totals([spy], [Completion(CHAT, "a", messages=messages, environment=environment)]) == [1]
    with pytest.raises(UserError, match="takes environments"):
        totals([spy])


def test_a_reward_model_reads_every_turn_of_an_episode(model):
    def episode(result):
        call = {"type": "function", "function": {"name": "add", "arguments": {}}}
        turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
        return Completion(CHAT, "Done", messages=[*turns, {"role": "assistant", "content": "Done"}])

    first, second = totals([model(labels=["score"])], [episode("4"), episode("error")])
    assert abs(first - second) > 1e-4


def test_what_a_function_logs_comes_with_its_scores():
    def logging(completions, log_extra, log_metric):
        log_extra("parsed", [text.strip() for text in completions[:2]])
        log_metric("valid", 1), log_metric("valid", 0)
        return [0] * len(completions)

    reward = WeightedReward.load([logging], tiny.compute())
    for _ in range(2):
        logged = [(score.extra, score.metrics) for score in reward(REPLIES)]
        assert logged == [({"parsed": text}, {"valid": 0.5}) for text in ("good", "bad")]
    with pytest.raises(UserError, match="log_extra 2 values of parsed for 4"):
        reward(REPLIES * 2)


def test_async_functions_share_one_event_loop_and_may_return_tensors():
    loops = set()

    async def slow(completions):
        loops.add(asyncio.get_running_loop())
        return torch.tensor([len(each) for each in completions])

    assert totals([slow]) == totals([slow]) == [5, 4] and len(loops) == 1


def test_trls_ready_functions_work_unchanged():
    replies = [Completion(CHAT, "<think>a</think>b", (1, 2, 1, 2, 1, 2)), Completion(CHAT, "b", (1,))]
    assert totals(["trl.rewards:think_format_reward"], replies) == [1, 0]
    assert totals([trl.rewards.get_soft_overlong_punishment(8, 4)], replies) == [-0.5, 0]
    assert totals([trl.rewards.get_repetition_penalty_reward(2, -1.0)], replies) == pytest.approx([-0.6, 0])


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("missing.py:f", "no such file"),
        ("rewards.py", "rewards.py:function"),
        ("math:nothing", "no attribute 'nothing'"),
        ("math:pi", "not a function"),
        (lambda completions, solution: [], "needs the column solution"),
        (lambda completions, trainer_state: [], "takes trainer_state, which is not passed"),
    ],
)
def test_a_function_that_cannot_work_is_refused_before_any_call(spec, cause):
    with pytest.raises(UserError, match=cause):
        WeightedReward.load([spec], tiny.compute(), columns=["answer"])


def test_a_reward_that_skips_a_whole_prompt_is_left_out_but_a_lone_gap_is_no_zero():
    completions = [Completion(prompt, "x") for prompt in map(Prompt, "abcd") for _ in range(2)]
    first, second = [1, 2, 1, 2, 1, 2, None, None], [None, None, None, 5, math.nan, math.nan, None, None]
    measured = totals([lambda: first, lambda: second], completions, weights=[1, 0.5])
    assert measured == pytest.approx([1, 2, math.nan, 4.5, *[math.nan] * 4], nan_ok=True)


def test_components_are_logged_apart_and_summed_by_weight(rl, tmp_path):
    def brevity(completion_ids):
        return [-len(ids) for ids in completion_ids]

    rlhf.grpo(**rl | {"reward": [rl["reward"], brevity]}, reward_weight=[2, 0.5], out=tmp_path)
    for row in tiny.metrics(tmp_path):
        assert row["reward/brevity"] == -row["length"]
        assert row["reward"] == pytest.approx(2 * row["reward/vowels"] + 0.5 * row["reward/brevity"])


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_classifier_gives_the_probability_of_the_chosen_label(model, problem):
    folder = model("bert", labels=["Rude", "Kind", "Dull"], problem_type=problem)
    inputs = tiny.tokenizer()(["It is good", "It is bad"], padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    expected = logits.sigmoid() if problem else logits.softmax(1)
    assert totals([folder], labels=["kind"]) == pytest.approx(expected[:, 1].tolist(), abs=1e-5)
    for labels, cause in [
        ([], "several labels.*Rude, Kind, Dull"),
        (["nice"], "no label nice"),
        (["kind", "x"], "no effect"),
    ]:
        with pytest.raises(UserError, match=cause):
            totals([folder], labels=labels)


def test_a_reward_model_with_a_permuted_vocabulary_gives_the_same_run(rl, model, tmp_path):
    folder, permuted = model(labels=["score"]), tmp_path / "permuted"
    shutil.copytree(folder, permuted)
    reward_model, old, new = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        tiny.tokenizer(),
        tiny.tokenizer(reverse=True),
    )
    rows = old.convert_tokens_to_ids(new.convert_ids_to_tokens(range(tiny.VOCABULARY)))
    reward_model.get_input_embeddings().weight.data = reward_model.get_input_embeddings().weight.data[rows]
    reward_model.save_pretrained(permuted), new.save_pretrained(permuted)
    assert old.encode("abc") != new.encode("abc")
    runs = [
        rlhf.ppo(**rl | {"reward": each, "steps": 1}, out=tmp_path / str(at)).out
        for at, each in enumerate([folder, permuted])
    ]
    first, second = ([row["reward"] for row in tiny.read_rows(run / "samples.jsonl")] for run in runs)
    assert first == pytest.approx(second, abs=1e-5) and len(set(first)) > 1


def test_text_beyond_a_reward_models_context_is_shortened_and_counted(rl, model, tmp_path):
    rlhf.grpo(**rl | {"reward": model("bert", labels=["score"], max_position_embeddings=8)}, out=tmp_path)
    assert 0 < tiny.metrics(tmp_path)[0]["shortened_for_reward"] <= 9
