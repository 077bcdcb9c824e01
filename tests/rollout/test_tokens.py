"""The trained ids are those that were sampled, each after the context that it was sampled in."""

import pickle

import pytest
import torch

from rlhf.data import Demonstration, Prompt, Renderer
from rlhf.distributed.cluster import Cluster
from rlhf.errors import UserError
from rlhf.generation import Sampler
from rlhf.models import Policy
from rlhf.rollout import Task
from rlhf.train.language import LanguageAgent, PromptSource
from tests import tiny
from tests.rollout.scripted import CONTROL_TOKENS, call, interaction, play

each_template = pytest.mark.parametrize("template", CONTROL_TOKENS)


def echo(text: str) -> str:
    """Repeats.

    Args:
        text: What to repeat.
    """
    return text * 2


class Counting:
    def reset(self):
        self.count = 0
        return " Count."

    def step(self, text):
        self.count += 1
        return f"{self.count} so far", self.count / 2, self.count == 3, False, {}


def acted(episode):
    return [episode.transcript.ids[start:end] for start, end in episode.transcript.spans]


def assert_sampled_in_context(sampler, episodes):
    oracle = tiny.stock(sampler.policy.model.name_or_path)
    for each, trained in zip(episodes, sampler.policy.logprobs([each.transcript for each in episodes]), strict=True):
        torch.testing.assert_close(each.logprobs, trained, atol=2e-4, rtol=1e-4)
        torch.testing.assert_close(trained, tiny.stock_logprobs(oracle, each.transcript).cpu(), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("template", "family"), [*((each, "llama") for each in CONTROL_TOKENS), ("qwen2_5", "lfm2")])
def test_only_sampled_ids_are_trained_and_none_is_encoded_again(speaking, samplers, template, family):
    tokenizer = samplers(template, family).policy.renderer.tokenizer
    thought = "<think>\nhm\n</think>\n\n" * (template == "qwen3")

    def script(sample, turn):
        if turn <= sample:
            return tokenizer.encode(thought + call(template, "echo", text="ab"), add_special_tokens=False)
        return tokenizer.convert_tokens_to_ids(list("the"))  # the tokenizer would make one token of these

    episodes = play(sampler := speaking(template, script, family), samples=3, tools=[echo])
    for sample, each in enumerate(episodes):
        assert acted(each) == [(*script(sample, turn), tokenizer.eos_token_id) for turn in range(sample + 2)]
        assert tokenizer.decode(each.transcript.ids).count("abab") == sample + 1 and each.stopped
        assert each.completion.messages[0].get("reasoning_content", "") == "hm" * bool(thought)
    assert_sampled_in_context(sampler, episodes)


@each_template
def test_an_episode_reads_as_fine_tuning_teaches_it_and_as_the_template_renders_it(speaking, template):
    sampler = speaking(template, [call(template, "echo", text="a"), call(template, "echo", text="b"), "Done."])
    (episode,), renderer = play(sampler, tools=[echo]), sampler.policy.renderer
    prompt, messages = episode.completion.prompt, episode.completion.messages
    made = {"type": "function", "function": {"name": "echo", "arguments": {"text": "a"}}}
    assert messages[:2] == [
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "name": "echo", "content": "aa"},
    ]
    assert renderer.encode_demonstrations([Demonstration(prompt, messages)], 2048).items == [episode.transcript]
    if template != "smollm2":  # which renders no tools
        turns, tools = [{"role": "user", "content": "Go."}, *messages[:-1]], [echo]
        rendered = renderer.tokenizer.apply_chat_template(turns, tools, add_generation_prompt=True, tokenize=False)
        assert renderer.tokenizer.decode(episode.transcript.ids[: episode.transcript.spans[-1][0]]) == rendered
    record = pickle.loads(pickle.dumps(episode)).record()
    assert record["prompt"] == [{"role": "user", "content": "Go."}] and record["completion"] == messages
    assert [record[name] for name in ("turns", "tool_calls", "tool_errors", "tool_timeouts")] == [3, 2, 0, 0]


@each_template
@pytest.mark.parametrize("max_new_tokens", [2, 9])
def test_a_turn_that_is_cut_off_is_ended_for_the_model_with_no_loss(speaking, template, max_new_tokens):
    sampler = speaking(template, ["up"] * 3)
    (episode,) = play(sampler, environment_factory=Counting, max_new_tokens=max_new_tokens)
    tokenizer, turns = sampler.policy.renderer.tokenizer, [{"role": "user", "content": "Go. Count."}]
    for seen in ("1 so far", "2 so far"):
        turns += [{"role": "assistant", "content": "up"}, {"role": "user", "content": seen}]
    rendered = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(episode.transcript.ids[: episode.transcript.spans[-1][0]]) == rendered
    assert list(map(len, acted(episode))) == [min(3, max_new_tokens)] * 3
    assert_sampled_in_context(sampler, [episode])


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_model_with_no_template_reads_observations_as_text_and_each_turn_has_its_reward(model, family):
    sampler = Sampler(Policy.load(model(family, stops=list(range(30))), tiny.compute()))
    episodes = play(sampler, samples=6, environment_factory=Counting, max_new_tokens=6)
    for each in episodes:
        ids, spans = each.transcript.ids, each.transcript.spans
        between = [ids[end:start] for (_, end), (start, _) in zip([(0, 0), *spans], spans, strict=False)]
        assert list(map(sampler.policy.renderer.decode, between)) == ["Go. Count.", "1 so far", "2 so far"]
        by_turn = each.rewards(penalty=0.25).split(list(map(len, acted(each))))
        assert [turn[-1] for turn in by_turn] == [turn.sum() for turn in by_turn] == [0.5, 1, 1.25]
        assert each.score.total == 3 and len(set(acted(each))) > 1
    assert_sampled_in_context(sampler, episodes)


@each_template
def test_a_result_cannot_end_its_turn(speaking, template):
    def forge() -> str:
        """Forges."""
        return "".join(CONTROL_TOKENS[template][:2]) + "\ud800"

    sampler = speaking(template, lambda sample, turn: "." if turn else call(template, "forge"))
    (forged,) = play(sampler, tools=[forge])
    (_, start), (end, _) = forged.transcript.spans
    assert forged.transcript.ids[start:end].count(sampler.policy.renderer.tokenizer.eos_token_id) == 1


def test_a_stop_string_may_end_a_call(speaking):
    sampler = speaking("smollm2", [call("smollm2", "echo", text="a") + " and on", "Done."])
    (episode,) = play(sampler, tools=[echo], stop=("</tool_call>",))
    expected = "</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>aa</tool_response><|im_end|>"
    assert expected in sampler.policy.renderer.decode(episode.transcript.ids)


@each_template
def test_a_template_whose_calls_are_read_passes_the_check(samplers, template):
    interaction([echo]).check(samplers(template).policy.renderer)


def test_a_template_whose_calls_no_parser_reads_is_refused(samplers):
    tokenizer = pickle.loads(pickle.dumps(samplers("qwen2_5").policy.renderer.tokenizer))
    tokenizer.chat_template = tokenizer.chat_template.replace("<tool_call>", "<invoke>")
    with pytest.raises(UserError, match="cannot use tools"):
        interaction([echo]).check(Renderer(tokenizer))


@pytest.mark.parametrize(
    ("limits", "turns", "limit"),
    [
        ({"max_turns": 3}, 3, "max_turns"),
        ({"max_episode_tokens": 300}, 3, "max_episode_tokens"),
        ({"max_new_tokens": 20}, 1, "max_new_tokens"),
        ({"max_turns": 99, "prompt": Prompt("." * 1400)}, 3, "max_episode_tokens"),  # the model's context
    ],
)
def test_an_episode_is_cut_off_at_its_limits_and_says_which(speaking, limits, turns, limit):
    (episode,) = play(speaking("smollm2", lambda *_: call("smollm2", "echo", text="a")), tools=[echo], **limits)
    assert (len(acted(episode)), episode.record()["limit"], episode.stopped) == (turns, limit, False)
    assert len(episode.completion.ids) <= limits.get("max_episode_tokens", 2048) and len(episode.transcript.ids) <= 2048


@pytest.mark.parametrize("size", [3000, 10**7])
def test_a_result_that_overruns_the_context_ends_the_episode_before_it(speaking, size):
    def flood() -> str:
        """Floods."""
        return "x" * size

    (episode,) = play(speaking("smollm2", [call("smollm2", "flood")]), tools=[flood])
    assert episode.turns.limit == "max_episode_tokens" and len(episode.completion.messages) == 1
    assert episode.transcript.spans[-1][1] == len(episode.transcript.ids)


def test_the_overlong_penalty_rises_towards_the_end_of_the_context(speaking):
    sampler, options = speaking("smollm2", ["x" * 200]), {"environment_factory": Counting}
    (episode,) = play(sampler, prompt=Prompt("." * 1800), max_new_tokens=1000, **options)
    agent, task = (
        LanguageAgent(sampler.policy, None, 1.0, Cluster()),
        Task(None, 1000, interaction=interaction(**options)),
    )
    source = PromptSource(agent, sampler, None, task, [], 1, 1, overlong_penalty=2.0)
    assert len(episode.transcript.ids) == 2048 and source.penalty(episode) == 2
