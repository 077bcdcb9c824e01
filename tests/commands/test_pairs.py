import json
from types import SimpleNamespace

from rlhf.cli import main
from rlhf.generation import Sampler
from tests import tiny

REPLIES = ["Hm</think>Yes", "So</think>No, never", "Let me see"]


def test_a_reply_that_ends_in_the_thought_that_the_cue_opened_is_left_out(model, tmp_path, monkeypatch, capsys):
    def sample(self, prompts, seeds, **sampling):
        encode = self.policy.renderer.tokenizer.encode
        return [
            SimpleNamespace(logprobs=[], states=[], ids=tuple(encode(text, add_special_tokens=False)), stopped=False)
            for text in REPLIES
        ]

    monkeypatch.setattr(Sampler, "sample", sample)
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>"))
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Well?"}\n')
    (tmp_path / "judge.py").write_text("def size(completions, **_):\n    return [len(str(c)) for c in completions]\n")
    settings = {
        "model": model(chat=True),
        "chat_template": tmp_path / "t.jinja",
        "data": tmp_path / "prompts.jsonl",
        "reward": f"{tmp_path / 'judge.py'}:size",
        "samples_per_prompt": 3,
        "max_new_tokens": 20,
        "out": tmp_path / "out",
    }
    assert main(["pairs", *tiny.flags(settings)]) == 0
    (row,) = map(json.loads, (tmp_path / "out" / "pairs.jsonl").read_text().splitlines())
    assert {row["chosen"], row["rejected"]} == set(REPLIES[:2])
    assert "2 left out (cut while reasoning)" in capsys.readouterr().out
