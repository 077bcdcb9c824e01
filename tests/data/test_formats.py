import pytest
from transformers import AutoTokenizer

from rlhf.data import Comparison, Demonstration, Pair, Prompt, Renderer
from rlhf.errors import UserError


def reloaded(renderer, folder):
    renderer.save(folder)
    return Renderer(AutoTokenizer.from_pretrained(folder))


def taught(renderer, prompt, reply="world"):
    return renderer.encode_demonstrations([Demonstration(Prompt(prompt), reply)], 999).items


@pytest.mark.parametrize("format", ["auto", "chat", "raw"])
@pytest.mark.parametrize("template", [None, "llama3.jinja"])
def test_a_saved_renderer_gives_the_same_ids(tokenizer_named, templates, chat, tmp_path, format, template):
    renderer = Renderer(tokenizer_named("bytes"), format=format, chat_template=template and str(templates / template))
    before = [taught(renderer, prompt) for prompt in ("Hello", chat("Hello"), "")]
    again = reloaded(renderer, tmp_path)
    assert [taught(again, prompt) for prompt in ("Hello", chat("Hello"), "")] == before
    assert again.stop_ids == renderer.stop_ids
    assert (before[0] == before[1]) == (format == "chat" or (format == "auto" and template is not None))


def test_a_base_model_taught_conversations_chats_in_plain_transformers(tokenizer_named, chat, tmp_path):
    renderer = Renderer(tokenizer_named("bytes"))
    (transcript,) = taught(renderer, chat("Hello"))
    assert renderer.tokenizer.decode(transcript.ids) == "<s>User: Hello\n\nAssistant: world</s>"
    again = reloaded(renderer, tmp_path)
    ids = again.tokenizer.apply_chat_template(chat("Hello"), add_generation_prompt=True)["input_ids"]
    assert tuple(ids) == transcript.ids[: transcript.spans[0][0]]
    assert taught(again, "Hello") == [transcript]
    assert renderer.fresh_ids == again.fresh_ids == ()


def test_a_base_model_taught_raw_text_gets_no_template(tokenizer_named, tmp_path):
    renderer = Renderer(tokenizer_named("bytes"))
    taught(renderer, "Hello")
    assert reloaded(renderer, tmp_path).tokenizer.chat_template is None


def test_a_reward_model_that_learned_from_bare_texts_is_given_bare_texts(tokenizer_named, tmp_path):
    renderer = Renderer(tokenizer_named("instruct"))
    pairs = [Comparison(Prompt(""), ("It was good", "It was bad"), (Pair(0, 1),))]
    (item,) = renderer.encode_comparisons(pairs, 99, purpose="reward").items
    assert reloaded(renderer, tmp_path).scoring_ids(["It was"], [" good"], 99).items == [item.transcripts[0].ids]


@pytest.mark.parametrize("lender", ["file", "model"])
def test_borrowed_control_tokens_are_fresh_and_stop_replies(tokenizer_named, templates, tmp_path, lender):
    source = templates / "qwen2_5.jinja" if lender == "file" else tokenizer_named("instruct").name_or_path
    renderer = Renderer(tokenizer_named("bytes"), chat_template=str(source))
    assert set(renderer.tokenizer.convert_ids_to_tokens(list(renderer.fresh_ids))) == {"<|im_start|>", "<|im_end|>"}
    stop = taught(renderer, "Hello")[0].ids[-1]
    assert stop in renderer.fresh_ids
    assert stop in reloaded(renderer, tmp_path).stop_ids


def test_tokens_are_fresh_only_when_the_model_does_not_stop_at_the_end_of_turn(chat_model):
    tokenizer, stop = chat_model
    end, other = tokenizer.convert_tokens_to_ids(stop), 50
    assert Renderer(tokenizer, stop_ids=[other, end]).fresh_ids == ()
    undeclared = Renderer(tokenizer, stop_ids=[other])
    assert end in undeclared.fresh_ids
    assert undeclared.stop_ids == {other, end, tokenizer.eos_token_id}


def test_tools_reach_the_model_whether_or_not_its_template_knows_them(chat_model, chat):
    renderer = Renderer(chat_model[0])
    tool = {"type": "function", "function": {"name": "look", "description": "Looks up", "parameters": {}}}
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
    reply = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "azure"}]
    transcripts = taught(renderer, [chat("Hello")[0] | {"tools": [tool]}], [*reply, chat("", "blue")[1]])
    first, second = (renderer.tokenizer.decode(t.ids[a:b]) for t in transcripts for a, b in t.spans)
    assert '"sky"' in first
    assert second.strip() == "blue" + chat_model[1]
    assert all(text in renderer.tokenizer.decode(transcripts[-1].ids) for text in ("Looks up", "azure"))


@pytest.mark.parametrize(
    ("name", "end"), [("phi4_mini", "<|end|>"), ("llama3_1_v2", "<|eot_id|>"), ("gptoss", "<|return|>")]
)
def test_a_reply_stops_at_the_end_of_its_turn_whatever_follows(tokenizer_named, templates, name, end):
    renderer = Renderer(tokenizer_named("bytes"), chat_template=str(templates / f"{name}.jinja"))
    assert renderer.tokenizer.decode(taught(renderer, "Hello")[0].ids).endswith("world" + end)


def test_a_thought_that_the_cue_opens_is_closed(tokenizer_named, templates):
    renderer = Renderer(tokenizer_named("bytes"), chat_template=str(templates / "deepseek_r1_distill.jinja"))
    for reply in ("world", "<think>\nHm\n</think>\n\nworld"):
        text = renderer.tokenizer.decode(taught(renderer, "Hello", reply)[0].ids)
        assert (text.count("<think>"), text.count("</think>"), "Hm" in text) == (1, 1, "Hm" in reply)


def test_a_conversation_that_the_template_refuses_is_counted(tokenizer_named, templates, chat):
    renderer = Renderer(tokenizer_named("bytes"), chat_template=str(templates / "gemma.jinja"))
    ((reason, count),) = renderer.encode_prompts([Prompt(chat("a") + chat("b"))], 99).dropped.items()
    assert "must alternate" in reason
    assert count == 1


@pytest.mark.parametrize("text", [None, "{% if %}", "no messages"])
def test_an_unusable_template_is_refused(tokenizer_named, tmp_path, text):
    path = tmp_path / "chat.jinja"
    if text:
        path.write_text(text)
    with pytest.raises(UserError, match="chat template"):
        Renderer(tokenizer_named("bytes"), chat_template=str(path))
