import math
import threading
import traceback

import pytest

from rlhf.data import Prompt
from rlhf.errors import UserError
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import WeightedReward
from tests import tiny
from tests.mock_endpoint import COMPARING, GRADING, answer, prefers_the_longer, serving, write_rubric

KEY, PROMPT, AT_ONCE = "sk-test-0123456789", Prompt("Q"), {"retry-after-ms": "1"}


@pytest.fixture
def said():
    return []


@pytest.fixture
def judge(tmp_path, said):
    def load(server, rubric=GRADING, timeout=60, **values):
        file = write_rubric(tmp_path / "r.yaml", **{"model": "m", "endpoint": server.url} | rubric | values)
        compute = tiny.compute(say=said.append)
        return WeightedReward.load([file], compute, timeout=timeout, cache=tmp_path / "cache.jsonl")

    return load


def completions(texts):
    return [Completion(PROMPT, text) for text in texts]


def totals(reward, texts="a"):
    return [score.total for score in reward(completions(texts))]


def test_scores_come_from_the_probabilities_or_else_the_text_and_the_unreadable_are_counted(judge, said):
    answers = {"a": answer("3", {"3": 0.6, "1": 0.2}), "b": answer("Grade: 2"), "c": answer("I cannot say")}
    with serving(lambda question: answers[question.splitlines()[-2]]) as server:
        reward = judge(server, request={"temperature": None, "seed": 1})
        assert totals(reward, "abc") == pytest.approx([2.5, 2, math.nan], nan_ok=True)
    assert reward.ungraded == 1 and "I cannot say" in said[-1] and server.url in said[0]
    request = server.requests[0]
    assert (request["path"], request["model"], request["seed"]) == ("/v1/chat/completions", "m", 1)
    assert request["logprobs"] and "temperature" not in request


def test_a_taste_for_the_first_place_cancels_and_equal_texts_tie(judge):
    with serving(prefers_the_longer) as server:
        reward = judge(server, COMPARING)
        assert totals(reward, ["a", "b"]) == pytest.approx([0.5, 0.5])
        assert totals(reward, ["long", "a", "a"]) == pytest.approx([0.8, 0.35, 0.35])
        assert len(server.requests) == 4
        against = reward.against([Completion(Prompt("Q"), "aa"), Completion(Prompt("another"), "")])
        assert totals(against, ["long", "a", "aa"]) == pytest.approx([0.8, 0.2, 0.5])
        assert math.isnan(totals(reward, ["alone"])[0])
        assert math.isnan(totals(reward.against([Completion(Prompt("another"), "")]), "ab")[0])


def test_a_comparison_that_is_unreadable_in_one_order_is_no_tie(judge):
    with serving(lambda question: answer("A" if "<completion_a>\nx" in question else "?")) as server:
        assert all(map(math.isnan, totals(judge(server, COMPARING), "xxy")))


def test_calls_run_side_by_side_up_to_the_bound(judge):
    three, slots = threading.Barrier(3, timeout=30), threading.Semaphore(3)

    def respond(question):
        if not slots.acquire(blocking=False):
            return 400, {}, "more than three at once"
        three.wait()
        slots.release()
        return answer("2")

    with serving(respond) as server:
        assert totals(judge(server, concurrency=3), "abcdefghi") == [2] * 9


def test_rate_limits_and_server_errors_are_retried_and_a_bad_request_is_not(judge):
    responses = iter([(429, AT_ONCE, {}), (503, AT_ONCE, {}), answer("2"), (400, AT_ONCE, "no logprobs here")])
    with serving(lambda question: next(responses)) as server:
        assert totals(judge(server)) == [2]
        with pytest.raises(UserError, match=r"answered 400.*no logprobs here.*set it to null"):
            totals(judge(server), "b")
    assert len(server.requests) == 4


def test_after_a_failure_only_what_was_not_answered_is_asked_again(judge, tmp_path):
    responses = iter([answer("1"), answer("?"), *[(500, AT_ONCE, "down")] * 7, *[answer("3")] * 4])
    with serving(lambda question: next(responses)) as server:
        with pytest.raises(UserError, match="answered 500"):
            totals(judge(server, concurrency=1), "abcd")
        with (tmp_path / "cache.jsonl").open("a") as cache:
            cache.write('{"request": "torn')
        for _ in range(2):
            assert totals(judge(server), "abcd") == pytest.approx([1, math.nan, 3, 3], nan_ok=True)
        assert len(server.requests) == 11
        assert totals(judge(server, model="other")) == totals(judge(server, grades=[1, 3])) == [3]


def test_text_beyond_the_endpoints_context_gets_no_score_until_the_server_takes_it(judge):
    responses = iter([(400, {}, {"error": {"code": "context_length_exceeded"}}), answer("2")])
    with serving(lambda question: next(responses)) as server:
        reward = judge(server)
        assert math.isnan(totals(reward)[0]) and reward.ungraded == 1
        assert totals(judge(server)) == [2]


def test_an_endpoint_that_hangs_or_is_something_else_stops_the_job(judge):
    over = threading.Event()
    with serving(lambda question: over.wait(30)) as server:
        with pytest.raises(UserError, match="gave no answer in"):
            totals(judge(server, timeout=0.2))
        over.set()
        with pytest.raises(UserError, match="not answer with a chat completion"):
            totals(judge(server))


def test_only_the_named_key_is_sent(judge, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID"):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: ambient")
    with serving(lambda question: answer("1")) as server:
        with pytest.raises(UserError, match="needs a key in the environment variable MY_KEY"):
            judge(server, api_key_env="MY_KEY")
        monkeypatch.setenv("MY_KEY", KEY + "\n")
        totals(judge(server), "a"), totals(judge(server, api_key_env="MY_KEY"), "b")
    assert [request["headers"]["authorization"] for request in server.requests] == [None, f"Bearer {KEY}"]
    assert not any("ambient" in str(request["headers"]) for request in server.requests)


def test_nothing_follows_a_redirect_or_goes_through_a_proxy_in_the_clear(judge, monkeypatch):
    with serving(lambda question: answer("1")) as other:
        for name, value in {"http_proxy": other.url.removesuffix("/v1"), "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        with (
            serving(lambda question: (307, {"location": other.url}, {})) as server,
            pytest.raises(UserError, match="307"),
        ):
            totals(judge(server))
    assert not other.requests


@pytest.mark.parametrize("response", [(401, {}, KEY[:-3]), (400, {}, KEY), answer(KEY)])
def test_a_key_that_the_endpoint_echoes_is_in_no_error_log_or_file(
    judge, said, response, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("MY_KEY", KEY)
    caplog.set_level("DEBUG")
    with serving(lambda question: response) as server:
        try:
            totals(judge(server, api_key_env="MY_KEY"))
        except UserError as error:
            said += traceback.format_exception(error)
    assert len(said) > 1
    assert KEY[:-3] not in "".join([*said, caplog.text, *(file.read_text() for file in tmp_path.iterdir())])
