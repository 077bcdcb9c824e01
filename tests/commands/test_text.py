"""The settings that decide how data becomes text reach every command that renders it."""

import datetime
import json

import pytest

import rlhf
from rlhf.cli import main
from rlhf.data import EncodedPrompt, Prompt, Renderer
from rlhf.errors import UserError
from rlhf.generation import CompletionOutput, Sampler
from rlhf.models import Policy
from rlhf.rewards.function import FunctionReward
from rlhf.rollout import Task, rollout
from tests import tiny

SWITCH = "{% if enable_thinking is defined and not enable_thinking %}quick {% endif %}"


@pytest.fixture
def rendered(monkeypatch):
    """The text of every prompt that is sampled for, and of every sequence that is encoded for training."""
    texts, decode = [], tiny.tokenizer().decode

    def spy(name, sequences):
        stock = getattr(Renderer, name)

        def encode(self, *arguments, **options):
            encoded = stock(self, *arguments, **options)
            texts.extend(decode(each.ids) for item in encoded.items for each in sequences(item))
            return encoded

        monkeypatch.setattr(Renderer, name, encode)

    spy("encode_prompts", lambda item: [item])
    spy("encode_demonstrations", lambda item: [item])
    spy("encode_comparisons", lambda item: item.transcripts)
    return texts


@pytest.mark.parametrize("command", ["sft", "reward", "dpo", "grpo", "pairs", "eval"])
def test_a_chat_template_and_its_arguments_reach_the_command(jobs, rl, model, command, rendered, tmp_path):
    (tmp_path / "t.jinja").write_text(SWITCH + tiny.TEMPLATE)
    sampling = {name: rl[name] for name in ("data", "reward", "max_new_tokens")} | {"max_prompts": 3}
    others = {"pairs": sampling, "eval": sampling | {"reference": model(chat=True)}}
    settings = others.get(command) or jobs[command] | {"steps": 1}
    settings |= {"model": model(chat=True), "chat_template": tmp_path / "t.jinja", "out": tmp_path / "out"}
    assert main([command, *tiny.flags(settings), "--chat-template-kwargs", "enable_thinking=False"]) == 0
    assert rendered and all(text.startswith("quick <start>user") for text in rendered)


def test_only_sft_takes_a_template_that_brings_new_tokens(rl, tmp_path):
    tokenizer = tiny.tokenizer(chat=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.chat_template = tiny.TEMPLATE.replace("<start>", "<turn>")
    tokenizer.save_pretrained(tmp_path / "lender")
    with pytest.raises(UserError, match=r"uses the token <turn>.*rlhf sft"):
        rlhf.grpo(**rl, chat_template=tmp_path / "lender", out=tmp_path / "out")


def test_a_resumed_run_prints_the_date_that_it_began_on(rl, rendered, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + tiny.TEMPLATE)
    settings = rl | {"chat_template": tmp_path / "t.jinja", "out": tmp_path / "out", "steps": 1}
    rlhf.grpo(**settings)
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    assert rendered[0].startswith(record["date"]) and datetime.date.fromisoformat(record["date"]).year > 2020
    (tmp_path / "out" / "run.json").write_text(json.dumps(record | {"date": "2001-02-03"}))
    rlhf.grpo(**settings | {"steps": 2})
    assert rendered[-1].startswith("2001-02-03")


def test_several_files_are_read_and_what_nothing_reads_is_named(rl, tmp_path, capsys):
    (tmp_path / "r.py").write_text("def f(completion_ids, key): return [ids[0] for ids in completion_ids]")
    flags = tiny.flags({name: rl[name] for name in ("model", "max_new_tokens")} | {"steps": 1, "out": tmp_path / "o"})
    for name in "ab":
        rows = [{"prompt": f"{name}{number}", "key": number, "source": "me"} for number in range(6)]
        flags += ["--data", tiny.write_rows(tmp_path / f"{name}.jsonl", rows)]
    assert main(["grpo", *flags, "--reward", f"{tmp_path}/r.py:f"]) == 0
    shown = capsys.readouterr().out
    assert "a.jsonl, b.jsonl: 12 rows read, 12 prompts kept" in shown and "not used: the column source\n" in shown


def test_a_reward_function_gets_the_reasoning_in_a_field_of_its_own(model, monkeypatch):
    sampler, seen = Sampler(Policy.load(model(chat=True), tiny.compute())), []
    ids = tuple(tiny.tokenizer().encode("<think>hm</think>42"))
    monkeypatch.setattr(sampler, "sample", lambda *_, **__: [CompletionOutput(ids, False, None, None)])
    ((only,),) = rollout(
        sampler, Task(None, 64), [EncodedPrompt(Prompt([{"role": "user", "content": "?"}]), (5,))], [(0,)], 1
    )
    FunctionReward(lambda completions: seen.extend(completions) or [0], ())([only.completion])
    assert seen == [[{"role": "assistant", "content": "<think>hm</think>42", "reasoning_content": "hm"}]]
