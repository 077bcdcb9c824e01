"""An OpenAI-compatible endpoint as a grader. The `openai` client retries as that API prescribes."""

import asyncio
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards.event_loop import run_async
from rlhf.rewards.judges.answers import expected_score
from rlhf.rewards.judges.cache import Cache, key_of
from rlhf.rewards.judges.quoting import Case, question
from rlhf.rewards.judges.rubric import Rubric

_RETRIES = 6
_REQUEST = {"temperature": 0, "max_completion_tokens": 256, "logprobs": True, "top_logprobs": 20}
_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent")
_TOO_LONG = re.compile(r"context.(length|size|window)", re.IGNORECASE)  # as OpenAI, vLLM and llama.cpp say it


class EndpointGrader:
    """`timeout` is for one request with its retries."""

    def __init__(
        self, rubric: Rubric, name: str, timeout: float, cache: Path | None, say: Callable[[str], None]
    ) -> None:
        if not find_spec("openai"):
            raise UserError(f"the judge {name} names an endpoint, which needs the openai package: pip install openai")
        self._rubric, self._name, self._timeout, self._cache, self._say = rubric, name, timeout, Cache(cache), say
        self._key = os.environ.get(rubric.api_key_env, "").strip() if rubric.api_key_env else ""
        if rubric.api_key_env and not re.fullmatch(r"[!-~]+", self._key):
            raise UserError(f"the judge {name} needs a key in the environment variable {rubric.api_key_env}")
        self.shortened = self.ungraded = 0
        self._first_failure = ""
        say(f"The judge {name} sends prompts and completions to {rubric.endpoint}.")

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        """The expected score of each case, or NaN if the answer has no grade or the case is beyond the context."""
        texts = [question(self._rubric, case) for case in cases]
        keys = [key_of(self._rubric.fingerprint, text) for text in texts]
        had_failed = bool(self._first_failure)
        if new := {key: text for key, text in zip(keys, texts, strict=True) if key not in self._cache.scores}:
            run_async(self._ask_all(iter(new.items())))
        if self._first_failure and not had_failed:
            self._say(f"The judge {self._name} gave no grade, and such cases get no score. {self._first_failure}")
        scores = [self._cache.scores.get(key, math.nan) for key in keys]
        self.ungraded += sum(map(math.isnan, scores))
        return scores

    async def _ask_all(self, waiting: Iterator[tuple[str, str]]) -> None:
        """After a failure no new request starts, and those under way are kept, since they are paid for."""
        import openai

        failures: list[UserError] = []

        async def work(client: Any) -> None:
            try:
                while not failures and (case := next(waiting, None)):
                    if (score := await self._ask(client, case[1])) is not None:
                        self._cache.add(case[0], score)
            except UserError as failure:
                failures.append(failure)

        # A redirect, or a proxy that can read plain HTTP, would take the text to a host that the user did not name.
        address = str(self._rubric.endpoint)
        transport = openai.DefaultAsyncHttpxClient(
            follow_redirects=False, trust_env=address.startswith("https:"), event_hooks={"request": [self._sign]}
        )
        async with openai.AsyncOpenAI(
            base_url=address, api_key="unused", max_retries=_RETRIES, http_client=transport
        ) as client:
            await asyncio.gather(*(work(client) for _ in range(self._rubric.concurrency)))
        if failures:
            raise failures[0]

    async def _sign(self, request: Any) -> None:
        """The client adds headers from OPENAI_* variables, which are not meant for every endpoint."""
        for name in [name for name in request.headers if name not in _HEADERS]:
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    async def _ask(self, client: Any, text: str) -> float | None:
        """None for a text beyond the context. That costs nothing, and the server may be given a longer one."""
        import openai

        options = {name: value for name, value in (_REQUEST | self._rubric.request).items() if value is not None}
        body = {"model": self._rubric.model, "messages": [{"role": "user", "content": text}], **options}
        try:
            async with asyncio.timeout(self._timeout if math.isfinite(self._timeout) else None):
                return self._score(await client.post("/chat/completions", body=body, cast_to=object))
        except TimeoutError:
            problem = f"gave no answer in {self._timeout:g} s: raise reward_timeout, or lower concurrency"
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:  # their text may quote the key
            given = f"the key in {self._rubric.api_key_env}" if self._key else "a request with no key: set api_key_env"
            problem = f"answered {error.status_code} to {given}"
        except openai.APIStatusError as error:
            if error.status_code == 400 and _TOO_LONG.search(error.response.text):
                self._no_grade("The text was beyond its context.")
                return None
            problem = f"answered {error.status_code}: {self._shown(error.response.text)}"
            if error.status_code in (400, 422):
                problem += f". To leave out one of {', '.join(options)}, set it to null under the rubric's request"
        except openai.APIError as error:
            problem = f"cannot be reached: {self._shown(str(error.__cause__ or error))}"
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "did not answer with a chat completion"
        raise UserError(f"the judge {self._name} at {self._rubric.endpoint} {problem}")

    def _score(self, response: Any) -> float:
        choice = response["choices"][0]
        if not math.isnan(score := expected_score(choice, self._rubric.grades)):
            return score
        cut = ", and was cut off at max_completion_tokens" * (choice.get("finish_reason") == "length")
        return self._no_grade(f"It answered {self._shown(choice['message'].get('content') or '')!r}{cut}.")

    def _no_grade(self, cause: str) -> float:
        self._first_failure = self._first_failure or cause
        return math.nan

    def _shown(self, text: str) -> str:
        return (text.replace(self._key, "[key]") if self._key else text)[:300]
