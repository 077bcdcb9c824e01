from rlhf.data import Renderer, is_held_out, prompt_hash, split

PROMPTS = [f"Question number {n}?" for n in range(2000)]


def test_about_the_share_is_held_out_and_shares_nest():
    small, large = ({prompt for prompt in PROMPTS if is_held_out(prompt, share)} for share in (0.1, 0.3))
    assert 160 < len(small) < 240
    assert small < large
    assert not any(is_held_out(prompt, 0) or not is_held_out(prompt, 1) for prompt in PROMPTS)


def test_the_held_out_prompts_never_change():
    assert [n for n in range(40) if is_held_out(PROMPTS[n], 0.1)] == [4, 11, 17, 31, 33]


def test_every_stage_holds_out_the_same_prompts_whatever_it_shortens(load_rows, tokenizer_named, chat):
    prompts = [chat(f"A long first turn {n} " * 9, "Yes", f"Last {n}") for n in range(40)]
    data = load_rows(*({"prompt": p, "chosen": "a", "rejected": bad} for p in prompts for bad in "bc"))
    renderer = Renderer(tokenizer_named("instruct"))
    expected = [n for n, prompt in enumerate(prompts) if is_held_out(prompt, 0.3)]
    encoded = [
        renderer.encode_prompts(data.prompts(), 60),
        renderer.encode_demonstrations(data.demonstrations(), 60),
        renderer.encode_comparisons(data.comparisons(), 60, purpose="reward"),
    ]
    assert all(each.shortened for each in encoded)
    for items in (data.prompts(), data.demonstrations(), data.comparisons(), *(e.items for e in encoded)):
        train, held_out = split(items, 0.3)
        assert [*map(prompt_hash, items)] == [*map(prompt_hash, data.prompts())]
        assert held_out == [items[n] for n in expected]
        assert train == [item for n, item in enumerate(items) if n not in expected]


def test_a_string_and_the_same_user_turn_agree(chat):
    assert all(is_held_out(prompt, 0.5) == is_held_out(chat(prompt), 0.5) for prompt in PROMPTS)


def test_pairs_that_share_only_some_words_are_split_by_their_own_text(load_rows):
    rows = ({"chosen": f"The film was good {n}", "rejected": f"The film was bad {n}"} for n in range(100))
    assert 30 < len(split(load_rows(*rows).comparisons(), 0.5)[1]) < 70


def test_an_implicit_prompt_is_on_one_side_only(load_rows):
    endings = [(" It is so.", " It is not."), (" Yes.", " No.")]
    rows = ({"chosen": p + good, "rejected": p + bad} for p in PROMPTS[:50] for good, bad in endings)
    _, held_out = split(load_rows(*rows).comparisons(), 0.5)
    expected = [prompt for prompt in PROMPTS[:50] if is_held_out(prompt, 0.5) for _ in endings]
    assert [comparison.answers[0].split("?")[0] + "?" for comparison in held_out] == expected
