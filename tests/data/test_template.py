import datetime

import pytest
from transformers import AutoTokenizer
from trl.chat_template_utils import add_response_schema

from rlhf.data import Comparison, Demonstration, Pair, Prompt, Renderer
from rlhf.errors import UserError

OFF = {"enable_thinking": False}
REASONED = {
    "field": {"content": "Four.", "reasoning_content": "Two twos."},
    "thinking": {"content": "Four.", "thinking": "Two twos."},
    "reasoning": {"content": "Four.", "reasoning": "Two twos."},
    "part": {"content": [{"type": "thinking", "thinking": "Two twos."}, {"type": "text", "text": "Four."}]},
    "inline": {"content": "<think>\nTwo twos.\n</think>\n\nFour."},
    "both": {"content": "<think>\nTwo twos.\n</think>\n\nFour.", "reasoning_content": "Two twos."},
}
THINKERS = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "deepseek_r1_distill", "smollm3", "llama3", "gptoss"]


@pytest.fixture
def renderer_with(tokenizer_named, templates):
    return lambda name, **options: Renderer(
        tokenizer_named("bytes"), chat_template=str(templates / f"{name}.jinja"), **options
    )


def prompt_text(renderer, prompt):
    return renderer.tokenizer.decode(renderer.encode_prompts([prompt], 9999).items[0].ids)


def test_template_kwargs_come_from_the_row_and_else_from_the_setting(renderer_with, load_rows, chat):
    rows = [{"prompt": "Hi", "chat_template_kwargs": each} for each in (OFF, None, '{"enable_thinking": true}')]
    for setting, thinking in (({}, [False, True, True]), (OFF, [False, False, True])):
        renderer = renderer_with("qwen3", chat_template_kwargs=setting)
        expected = [
            renderer.tokenizer.apply_chat_template(
                chat("Hi"), add_generation_prompt=True, tokenize=False, enable_thinking=on
            )
            for on in thinking
        ]
        assert [prompt_text(renderer, prompt) for prompt in load_rows(*rows).prompts()] == expected
    assert expected[0] != expected[2]


def test_a_rows_kwargs_reach_training_and_scoring_and_outlast_shortening(renderer_with, load_rows, chat):
    renderer = renderer_with("smollm3")
    row = {"prompt": chat("old " * 300, "one", "Hi"), "chosen": "Ho", "rejected": "No", "chat_template_kwargs": OFF}
    data = load_rows(row)
    encoded = [
        renderer.encode_comparisons(data.comparisons(), 500, purpose=purpose) for purpose in ("policy", "reward")
    ]
    rows = [each.items[0].transcripts[0].ids for each in encoded]
    rows += [renderer.encode_demonstrations(data.demonstrations(), 500).items[0].ids]
    rows += renderer.scoring_ids([data.prompts()[0].content], ["Ho"], 500).items
    for text in map(renderer.tokenizer.decode, rows):
        assert "/no_think" in text and "old old" not in text and text.count("</think>") == 1


def test_a_saved_renderer_keeps_its_template_kwargs(renderer_with, tmp_path):
    renderer = renderer_with("qwen3", chat_template_kwargs=OFF)
    renderer.save(tmp_path)
    again = Renderer(AutoTokenizer.from_pretrained(tmp_path))
    assert prompt_text(again, Prompt("Hi")).endswith("</think>\n\n")
    changed = Renderer(AutoTokenizer.from_pretrained(tmp_path), chat_template_kwargs={"enable_thinking": True})
    assert prompt_text(changed, Prompt("Hi")).endswith("assistant\n")


def test_a_saved_template_defaults_to_the_latest_kwargs_for_any_reader(renderer_with, chat, tmp_path):
    def served(folder, **kwargs):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / folder)
        assert tokenizer.chat_template.count("set enable_thinking") == 1
        return tokenizer.apply_chat_template(chat("Hi"), add_generation_prompt=True, tokenize=False, **kwargs)

    renderer = renderer_with("qwen3", chat_template_kwargs=OFF)
    renderer.save(tmp_path / "first")
    for folder, kwargs in (("second", {}), ("on", {"enable_thinking": True})):
        Renderer(AutoTokenizer.from_pretrained(tmp_path / "first"), chat_template_kwargs=kwargs).save(tmp_path / folder)
    assert served("first") == served("second") == prompt_text(renderer, Prompt("Hi"))
    assert served("on") == served("first", enable_thinking=True) == prompt_text(renderer_with("qwen3"), Prompt("Hi"))


def test_reasoning_in_a_channel_is_still_found_after_defaults_are_saved(renderer_with, tmp_path):
    renderer_with("gptoss", chat_template_kwargs={"reasoning_effort": "low"}).save(tmp_path)
    renderer = Renderer(AutoTokenizer.from_pretrained(tmp_path))
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Four."
    assert renderer.reply_text(renderer.tokenizer.encode(text, add_special_tokens=False)) == "Four."


def test_an_argument_that_the_template_does_not_read_is_refused(renderer_with):
    with pytest.raises(UserError, match="enable_thinkng"):
        renderer_with("qwen3", chat_template_kwargs={"enable_thinkng": False})


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_is_trained_once_in_one_thought_however_it_is_given(renderer_with, load_rows, chat, name):
    renderer = renderer_with(name)
    data = load_rows(*({"messages": [*chat("2+2?"), {"role": "assistant", **turn}]} for turn in REASONED.values()))
    first, *others = renderer.encode_demonstrations(data.demonstrations(), 9999).items
    assert others == [first] * (len(REASONED) - 1)
    target = renderer.tokenizer.decode(first.ids[first.spans[0][0] :])
    assert target.count("Two twos.") == target.count("Four.") == 1
    after_question = renderer.tokenizer.decode(first.ids).partition("2+2?")[2]
    assert after_question.count("<think>") == after_question.count("</think>") == (name != "gptoss")


def test_both_sides_follow_one_prompt_when_only_one_reasons(renderer_with):
    renderer = renderer_with("qwen3_5_nothink")
    pairs = [Comparison(Prompt("2+2?"), (REASONED["inline"]["content"], "Five."), (Pair(0, 1),))]
    chosen, rejected = renderer.encode_comparisons(pairs, 999, purpose="policy").items[0].transcripts
    assert chosen.ids[: chosen.spans[0][0]] == rejected.ids[: rejected.spans[0][0]]
    assert renderer.tokenizer.decode(rejected.ids).endswith("assistant\n<think>\n\n</think>\n\nFive.<|im_end|>")


def test_with_thinking_off_a_reply_that_reasons_is_counted_and_no_thought_is_doubled(renderer_with):
    renderer = renderer_with("qwen3", chat_template_kwargs=OFF)
    replies = [REASONED["inline"]["content"], "<think>\n\n</think>\n\nFour.", "Four."]
    encoded = renderer.encode_demonstrations([Demonstration(Prompt("2+2?"), reply) for reply in replies], 999)
    assert encoded.dropped == {"reasoning in a reply, with thinking turned off": 1}
    assert encoded.items[0] == encoded.items[1]


def sampled(renderer, reply):
    (item,) = renderer.encode_demonstrations([Demonstration(Prompt("2+2?"), reply)], 9999).items
    return item.ids[item.spans[0][0] :], item.ids[: item.spans[0][0]]


@pytest.mark.parametrize("name", THINKERS)
def test_a_sampled_reply_comes_with_its_reasoning_apart(renderer_with, name):
    renderer = renderer_with(name)
    ids, prompt = sampled(renderer, REASONED["inline"]["content"])
    assert renderer.reply_message(ids, prompt) == {"role": "assistant", **REASONED["field"]}
    assert renderer.reply_message(*sampled(renderer, "Four.")) == {"role": "assistant", "content": "Four."}
    unfinished = next(ids[:end] for end in range(len(ids)) if "twos" in renderer.tokenizer.decode(ids[:end]))
    assert renderer.reply_message(unfinished, prompt)["content"] == ""


def test_the_text_of_a_reply_keeps_think_tags_and_leaves_out_other_channels(renderer_with):
    qwen, gptoss, reply = renderer_with("qwen3"), renderer_with("gptoss"), REASONED["inline"]["content"]
    assert qwen.reply_text(sampled(qwen, reply)[0]) == reply
    ids, prompt = sampled(gptoss, reply)
    assert gptoss.reply_text(ids) == "Four."
    assert gptoss.tokenizer.response_template is None
    parsed = add_response_schema(gptoss.tokenizer).parse_response(list(ids), prefix=list(prompt))
    assert (parsed["content"], parsed["thinking"]) == ("Four.", "Two twos.")


@pytest.mark.parametrize(
    ("name", "printed"), [("gptoss", "2019-03-07"), ("llama3_2", "07 Mar 2019"), ("smollm3", "07 March 2019")]
)
def test_a_template_prints_the_date_that_it_was_given_and_is_saved_with_its_clock(
    renderer_with, tmp_path, name, printed
):
    renderer = renderer_with(name, date=datetime.date(2019, 3, 7))
    assert printed in prompt_text(renderer, Prompt("Hi"))
    assert printed in renderer.tokenizer.decode(renderer.scoring_ids(["Hi"], ["Ho"], 9999).items[0])
    renderer.save(tmp_path)
    assert "strftime_now(" in (tmp_path / "chat_template.jinja").read_text()


def test_a_borrowed_template_keeps_its_variant_for_tools(tokenizer_named, templates, chat, tmp_path):
    lender = tokenizer_named("bytes")
    lender.add_tokens(["<|im_start|>", "<|im_end|>", "<tool_call>"], special_tokens=True)
    plain, with_tools = ((templates / f"{name}.jinja").read_text() for name in ("smollm2", "qwen2_5"))
    lender.chat_template = {"default": plain, "tool_use": with_tools}
    lender.save_pretrained(tmp_path / "lender")
    Renderer(tokenizer_named("bytes"), chat_template=str(tmp_path / "lender")).save(tmp_path / "borrower")
    renderer = Renderer(AutoTokenizer.from_pretrained(tmp_path / "borrower"))
    tools = [{"type": "function", "function": {"name": "look"}}]
    expected = lender.apply_chat_template(chat("Hi"), tools=tools, add_generation_prompt=True, tokenize=False)
    assert prompt_text(renderer, Prompt([chat("Hi")[0] | {"tools": tools}])) == expected
    assert "<tool_call>" in renderer.tokenizer.get_added_vocab()
