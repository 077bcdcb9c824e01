import json
import math
import time

import pytest

from rlhf.data import Prompt
from rlhf.errors import UserError
from rlhf.rewards import failures
from rlhf.rewards.completion import Completion
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.importing import import_object


def failure(function, texts):
    batch = [Completion(Prompt(f"question {at}", {"answer": at}), text) for at, text in enumerate(texts)]
    with pytest.raises(UserError) as caught:
        FunctionReward(function, ["answer"])(batch)
    return str(caught.value)


@pytest.mark.parametrize("culprit", [0, 37, 99])
def test_the_users_frames_and_the_failing_completion_are_shown_after_few_calls(culprit):
    calls = []

    def parsed(completions):
        calls.append(1)
        return [json.loads(text) for text in completions]

    message = failure(parsed, ["oops " if at == culprit else "1" for at in range(100)])
    assert "json.loads(text)" in message and "JSONDecodeError" in message
    assert "function.py" not in message and "decoder.py" not in message.split("During handling")[-1]
    assert f"'question {culprit}'" in message and "'oops '" in message and f"{{'answer': {culprit}}}" in message
    assert "others too" not in message and len(calls) <= 2 * math.ceil(math.log2(100)) + 2


def test_an_async_function_that_fails_on_everything_is_said_to():
    async def broken(completions):
        return {}["score"]

    message = failure(broken, "abcd")
    assert '{}["score"]' in message and "others too" in message and "asyncio" not in message


def test_no_completion_is_blamed_for_an_error_that_only_the_search_caused():
    def grouped(completions):
        assert len(completions) == 4
        return 1 / 0

    message = failure(grouped, "abcd")
    assert "whole batch of 4" in message and "AssertionError" not in message and "question" not in message


def test_the_search_gives_up_on_a_function_that_hangs(monkeypatch):
    monkeypatch.setattr(failures, "_SECONDS_TO_SEARCH", 0.05)
    message = failure(lambda completions: 1 / 0 if len(completions) == 4 else time.sleep(600), "abcd")
    assert "ZeroDivisionError" in message and "too slow" in message


def test_long_texts_are_abridged():
    assert len(failure(lambda completions: 1 / 0, ["x" * 100_000])) < 2000


def test_classes_are_imported_too_and_a_file_that_fails_shows_its_line(tmp_path):
    (tmp_path / "good.py").write_text("class Game:\n    size = 3")
    (tmp_path / "bad.py").write_text("x = 1\nx['a']")
    assert import_object(f"{tmp_path}/good.py:Game", "environment").size == 3
    with pytest.raises(UserError, match=r'(?s)cannot load the tool .*bad.py", line 2'):
        import_object(f"{tmp_path}/bad.py:f", "tool")
    with pytest.raises(UserError, match=r"as file\.py:name"):
        import_object(f"{tmp_path}/good.py", "tool")
