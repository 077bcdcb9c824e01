import random

import pytest

from rlhf.data import Comparison, Demonstration, Pair, Prompt, Renderer
from rlhf.errors import UserError

RAW = ["gpt2", "bytes", "sentencepiece"]


def targets(renderer, transcripts):
    return [renderer.tokenizer.decode(t.ids[start:end]) for t in transcripts for start, end in t.spans]


def compare(prompt, *answers):
    return Comparison(Prompt(prompt), answers, tuple(Pair(0, n) for n in range(1, len(answers))))


def prompt_ids(renderer, prompt):
    return renderer.encode_prompts([Prompt(prompt)], 9999).items[0].ids


def random_text(rng):
    return "".join(rng.choices(["Hello", "a", "sky", " ", " ", "\n", "\n\n", "."], k=rng.randint(0, 5)))


def test_a_chat_prompt_has_the_templates_ids_in_every_stage(chat_model, chat):
    tokenizer, _ = chat_model
    renderer = Renderer(tokenizer)
    expected = tuple(tokenizer.apply_chat_template(chat("Hello"), add_generation_prompt=True)["input_ids"])
    assert prompt_ids(renderer, "Hello") == prompt_ids(renderer, chat("Hello")) == expected
    (demo,) = renderer.encode_demonstrations([Demonstration(Prompt("Hello"), "world")], 999).items
    (item,) = renderer.encode_comparisons([compare("Hello", "world", "sky")], 999, purpose="policy").items
    assert demo == item.transcripts[0]
    assert demo.ids[: demo.spans[0][0]] == expected


@pytest.mark.parametrize("name", RAW)
def test_a_raw_prompt_has_exactly_the_bos_that_the_model_expects(tokenizer_named, name):
    tokenizer = tokenizer_named(name)
    renderer = Renderer(tokenizer)
    assert list(prompt_ids(renderer, "The sky")) == tokenizer("The sky")["input_ids"]
    demos = [Demonstration(Prompt("The sky"), " is blue"), Demonstration(Prompt(""), "The sky is blue")]
    for transcript in renderer.encode_demonstrations(demos, 99).items:
        assert list(transcript.ids) == [*tokenizer("The sky is blue")["input_ids"], tokenizer.eos_token_id]
    assert prompt_ids(renderer, tokenizer.bos_token + "The sky").count(tokenizer.bos_token_id) == 1


def test_the_targets_are_the_replies_and_one_stop_token_each(chat_model, chat):
    tokenizer, stop = chat_model
    renderer = Renderer(tokenizer)
    turns = chat("Hello", "one", "And?", "two", "And?", "three" + stop, system="Be brief.")
    transcripts = renderer.encode_demonstrations([Demonstration(Prompt(turns[:2]), turns[2:])], 999).items
    assert [text.strip() for text in targets(renderer, transcripts)] == [f"one{stop}", f"two{stop}", f"three{stop}"]
    assert tokenizer.convert_tokens_to_ids(stop) in renderer.stop_ids
    assert "Be brief." in tokenizer.decode(transcripts[-1].ids)


def test_a_conversation_is_one_transcript_unless_the_template_rewrites_it(tokenizer_named, templates, chat):
    renderer = Renderer(tokenizer_named("bytes"), chat_template=str(templates / "qwen3.jinja"))
    for reply, count in (("one", 1), ("<think>\nHm\n</think>\n\none", 2)):
        turns = chat("Hello", reply, "And?", "two")
        assert len(renderer.encode_demonstrations([Demonstration(Prompt("Hello"), turns[1:])], 999).items) == count


def test_each_reply_follows_the_ids_that_would_prompt_it(chat_model, chat):
    renderer, rng = Renderer(chat_model[0]), random.Random(0)
    for _ in range(15):
        thought = rng.choice(["", "<think>\nHm\n</think>\n\n"])
        turns = chat(*(thought * (n % 2) + random_text(rng) + "a" + random_text(rng) for n in range(6)))
        transcripts = renderer.encode_demonstrations([Demonstration(Prompt(turns[:1]), turns[1:])], 999).items
        contexts = [transcript.ids[:start] for transcript in transcripts for start, _ in transcript.spans]
        assert contexts == [prompt_ids(renderer, turns[:n]) for n in (1, 3, 5)]
        assert all(("Hm" in text) == bool(thought) for text in targets(renderer, transcripts))


@pytest.mark.parametrize("name", RAW)
def test_a_raw_prompt_stays_a_prefix_and_the_text_is_rebuilt_exactly(tokenizer_named, name):
    renderer, rng = Renderer(tokenizer_named(name)), random.Random(0)
    for _ in range(200):
        prompt, reply = "The" + random_text(rng), random_text(rng) + "world"
        (transcript,) = renderer.encode_demonstrations([Demonstration(Prompt(prompt), reply)], 99).items
        ((start, end),) = transcript.spans
        assert transcript.ids[:start] == prompt_ids(renderer, prompt)
        assert renderer.tokenizer.decode(transcript.ids, skip_special_tokens=True) == prompt + reply
        assert renderer.reply_text(transcript.ids[start:end]) == reply


def test_rows_without_a_sound_target_are_counted(tokenizer_named, chat):
    muted = [{"role": "assistant", "content": "one", "weight": 0}]
    replies = [muted, "a<|im_end|>b", "word " * 99, [*muted, *chat("And?", "two")]]
    renderer = Renderer(tokenizer_named("instruct"))
    encoded = renderer.encode_demonstrations([Demonstration(Prompt("Hello"), reply) for reply in replies], 80)
    assert encoded.dropped == {"no reply": 1, "stop token inside a reply": 1, "too long": 1}
    assert targets(renderer, encoded.items) == ["two<|im_end|>"]


def test_a_shortened_prompt_is_the_longest_valid_render_that_fits(chat_model, chat):
    renderer = Renderer(chat_model[0])
    turns = chat(*(f"turn {n}" for n in range(7)), system="Be brief.")
    for start in (3, 5, 7):
        kept = [turns[0], *turns[start:]]
        ids = prompt_ids(renderer, kept)
        encoded = renderer.encode_prompts([Prompt(turns, {"truth": 1})], len(ids) + 1)
        (item,) = encoded.items
        assert (item.prompt, item.ids, encoded.shortened) == (Prompt(kept, {"truth": 1}), ids, 1)
    assert renderer.encode_prompts([Prompt(turns), Prompt("")], len(ids) - 1).dropped == {
        "too long": 1,
        "empty prompt": 1,
    }


def test_a_long_conversation_still_teaches_every_reply_that_fits(tokenizer_named, chat):
    renderer = Renderer(tokenizer_named("instruct"))
    turns = chat("a", "one", "b", "word " * 99, "c", "two", "d", "three")
    encoded = renderer.encode_demonstrations([Demonstration(Prompt(turns[:1]), turns[1:])], 60)
    assert targets(renderer, encoded.items) == ["one<|im_end|>", "two<|im_end|>", "three<|im_end|>"]
    assert encoded.shortened == 1
    assert all(len(transcript.ids) <= 60 for transcript in encoded.items)


def test_plain_text_that_was_cut_does_not_teach_the_model_to_stop(tokenizer_named):
    renderer = Renderer(tokenizer_named("gpt2"))
    encoded = renderer.encode_demonstrations([Demonstration(Prompt(""), "one two three four five")], 3)
    assert (targets(renderer, encoded.items), encoded.shortened) == ([" two three"], 1)


@pytest.mark.parametrize("purpose", ["policy", "reward"])
@pytest.mark.parametrize("name", RAW)
def test_explicit_and_implicit_prompts_give_the_same_ids(tokenizer_named, name, purpose):
    pairs = [compare("The sky is", " blue", " black"), compare("", "The sky is blue", "The sky is black")]
    explicit, implicit = Renderer(tokenizer_named(name)).encode_comparisons(pairs, 99, purpose=purpose).items
    assert [t.ids for t in explicit.transcripts] == [t.ids for t in implicit.transcripts]


def test_a_policy_is_trained_on_the_first_word_of_texts_that_share_none(tokenizer_named):
    renderer = Renderer(tokenizer_named("gpt2"))
    (item,) = renderer.encode_comparisons([compare("", "So good", "Not good")], 99, purpose="policy").items
    assert targets(renderer, item.transcripts) == ["So good<|endoftext|>", "Not good<|endoftext|>"]


def test_no_pair_with_equal_ids_is_kept(tokenizer_named):
    long = "word " * 50
    comparison = compare("Say", " yes", " YES", long + "a", " no")
    encoded = Renderer(tokenizer_named("bert")).encode_comparisons(
        [comparison, compare("Say", long + "a", long + "b")], 20, purpose="reward"
    )
    assert encoded.dropped == {"identical sides as tokens": 1, "too long": 2}
    assert [item.comparison for item in encoded.items] == [compare("Say", " yes", " no")]


@pytest.mark.parametrize("purpose", ["policy", "reward"])
def test_both_sides_keep_the_same_history(tokenizer_named, chat, purpose):
    renderer = Renderer(tokenizer_named("instruct"))
    turns = chat("old " * 20, "one", "recent", "two", "Hello")
    encoded = renderer.encode_comparisons([compare(turns, "a", "word " * 20, "word " * 99)], 80, purpose=purpose)
    (item,) = encoded.items
    assert (item.comparison.prompt.content, encoded.shortened) == (turns[2:], 1)
    assert encoded.dropped == {"too long": 1}
    context = prompt_ids(renderer, turns[2:])
    assert all(t.ids[: len(context)] == context and len(t.ids) <= 80 for t in item.transcripts)


def test_a_reward_model_reads_the_same_ids_in_training_and_for_a_sampled_reply(chat_model, chat):
    tokenizer, _ = chat_model
    renderer, prompt = Renderer(tokenizer), chat("Hello", "one", "And?")
    comparisons = [compare(prompt, "The sky", "two")]
    trained = renderer.encode_comparisons(comparisons, 999, purpose="reward").items[0].transcripts[0]
    sampled = renderer.encode_comparisons(comparisons, 999, purpose="policy").items[0].transcripts[0]
    reply = renderer.reply_text(sampled.ids[sampled.spans[0][0] :])
    assert renderer.scoring_ids([prompt], [reply], 999).items == [trained.ids]
    assert list(trained.ids) == tokenizer.apply_chat_template(chat("Hello", "one", "And?", "The sky"))["input_ids"]


@pytest.mark.parametrize("name", [*RAW, "bert"])
def test_raw_text_is_scored_as_the_tokenizer_encodes_it(tokenizer_named, name):
    tokenizer = tokenizer_named(name)
    renderer = Renderer(tokenizer)
    expected = tokenizer("The sky is blue")["input_ids"]
    tokenizer("someone else's call", truncation=True, max_length=3)
    text, empty = renderer.scoring_ids(["The sky", ""], [" is blue", ""], 99).items
    assert list(text) == expected
    assert empty


def test_reward_spans_differ_in_length_as_the_answers_do(tokenizer_named):
    comparisons = [compare("word " * 40, "the sky is blue", "the sky is blue and very wide")]
    (item,) = Renderer(tokenizer_named("instruct")).encode_comparisons(comparisons, 999, purpose="reward").items
    short, long = (end - start for transcript in item.transcripts for start, end in transcript.spans)
    assert long - short == 3
    assert 2 <= short <= 8


def test_an_encoder_gets_its_own_markers_however_it_is_cut(tokenizer_named, chat):
    renderer = Renderer(tokenizer_named("bert"))
    encoded = renderer.scoring_ids(["word " * 50, chat("a " * 50 + "end"), chat("Hi")], ["yes"] * 3, 9)
    assert encoded.shortened == 2
    assert [renderer.tokenizer.decode(ids) for ids in encoded.items] == [
        "[CLS] word word word word word word yes [SEP]",
        "[CLS] user : a end assistant : yes [SEP]",
        "[CLS] user : hi assistant : yes [SEP]",
    ]


def test_scoring_fits_any_limit_and_keeps_the_end_of_the_reply(chat_model, chat):
    renderer = Renderer(chat_model[0])
    prompt = chat("Hello " * 30, "one", "world " * 30, system="Be brief.")
    for limit in (25, 60, 150):
        first, second = renderer.scoring_ids([prompt] * 2, ["sky " * 20 + end for end in "ab"], limit).items
        assert first != second
        assert max(len(first), len(second)) <= limit


def test_an_encoder_cannot_be_taught_to_reply(tokenizer_named):
    with pytest.raises(UserError, match="no end-of-text token"):
        Renderer(tokenizer_named("bert")).encode_demonstrations([Demonstration(Prompt("a"), "b")], 9)
