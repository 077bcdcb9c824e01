import json

import pytest

from rlhf.data import Demonstration, Prompt, Renderer
from rlhf.data.dataset import to_record
from rlhf.errors import UserError


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def sharegpt(turn):
    return {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}


def hh(turns):
    return "".join(f"\n\n{'Human' if t['role'] == 'user' else 'Assistant'}: {t['content']}" for t in turns)


Q, GOOD, BAD = "What colour is the sky?", "It is blue.", "It is green."
HISTORY = [user("Hello"), bot("Hi there"), user(Q)]


def conversational_layouts(turns):
    good, bad = [*turns, bot(GOOD)], [*turns, bot(BAD)]
    return [
        {"prompt": turns, "chosen": [bot(GOOD)], "rejected": [bot(BAD)]},
        {"chosen": good, "rejected": bad},
        {"prompt": turns[0]["content"], "chosen": good, "rejected": bad},
        {"prompt": turns[0]["content"], "chosen": good, "rejected": bad, "messages": good},
        {"chosen": hh(good), "rejected": hh(bad)},
        {"prompt": hh(turns) + "\n\nAssistant:", "chosen": GOOD, "rejected": BAD},
        {"prompt": hh(turns) + "\n\nAssistant:", "chosen": " " + GOOD, "rejected": " " + BAD},
        {"conversations": [*map(sharegpt, turns)], "chosen": sharegpt(good[-1]), "rejected": sharegpt(bad[-1])},
        {"input": {"messages": turns}, "preferred_output": [bot(GOOD)], "non_preferred_output": [bot(BAD)]},
        {"conversation_a": bad, "conversation_b": good, "winner": "model_b"},
        {"messages": good, "rejected_response": BAD},
        {"messages": good, "rejected_messages": bad},
        {"prompt": json.dumps(turns), "chosen": json.dumps([bot(GOOD)]), "rejected": repr([bot(BAD)])},
        {"conversations": turns, "chosen": json.dumps(sharegpt(good[-1])), "rejected": json.dumps(sharegpt(bad[-1]))},
    ]


SINGLE_TURN = [
    *conversational_layouts([user(Q)]),
    {"prompt": Q, "chosen": GOOD, "rejected": BAD},
    {"prompt": Q, "chosen": Q + GOOD, "rejected": Q + BAD},
    {"query": Q, "response": GOOD, "rejected_response": BAD},
    {"system": "", "question": Q, "chosen": GOOD, "rejected": BAD},
    {"instruction": Q, "input": "", "chosen": GOOD, "rejected": BAD},
    {"prompt": Q, "response_a": GOOD, "response_b": BAD, "winner": "A"},
    {"prompt": Q, "response_0": BAD, "response_1": GOOD, "better_response_id": 1},
    {"prompt": Q, "response1": GOOD, "response2": BAD, "label": 1.0},
    {"prompt": Q, "responses": [BAD, GOOD], "scores": [0, 0.5]},
    {"prompt": Q, "responses": [BAD, GOOD], "ranks": [1, 0]},
    {"prompt": Q, "ranked_responses": [GOOD, BAD]},
    {"prompt": Q, "answers": [{"answer": BAD, "rank": 2}, {"answer": GOOD, "rank": 1}]},
    {"instruction": Q, "completions": [{"response": GOOD, "score": 9}, {"response": BAD, "score": "3"}]},
]
SEVERAL_TURNS = [
    *conversational_layouts(HISTORY),
    {"instruction": Q, "history": [["Hello", "Hi there"]], "chosen": GOOD, "rejected": BAD},
]


@pytest.mark.parametrize(
    ("turns", "row"), [*(([user(Q)], row) for row in SINGLE_TURN), *((HISTORY, row) for row in SEVERAL_TURNS)]
)
def test_the_same_pair_gives_the_same_ids_in_every_layout(load_rows, tokenizer_named, turns, row):
    tokenizer = tokenizer_named("instruct")
    (item,) = (
        Renderer(tokenizer).encode_comparisons(load_rows(row, repeat="cut").comparisons(), 999, purpose="reward").items
    )
    (pair,) = item.comparison.pairs
    for position, answer in ((pair.chosen, GOOD), (pair.rejected, BAD)):
        expected = tokenizer.apply_chat_template([*turns, bot(answer)])["input_ids"]
        assert list(item.transcripts[position].ids) == expected


def test_a_system_column_becomes_the_first_turn(load_rows, chat):
    data = load_rows({"system": "Be brief.", "question": Q, "chosen": GOOD, "rejected": BAD})
    assert data.prompts() == [Prompt(chat(Q, system="Be brief."))]


def test_sides_that_part_early_keep_all_their_later_turns(load_rows, chat):
    good, bad = chat(Q, GOOD, "Sure?", "Yes"), chat(Q, BAD)
    (comparison,) = load_rows({"chosen": good, "rejected": bad}).comparisons()
    assert (comparison.prompt.content, comparison.answers) == (chat(Q), (good[1:], BAD))


def test_replies_that_happen_to_echo_the_prompt_are_left_whole(load_rows):
    echo = {"prompt": "Hello", "chosen": "Hello to you", "rejected": "Hello yourself"}
    data = load_rows(echo, {"prompt": Q, "chosen": GOOD, "rejected": BAD})
    assert data.comparisons()[0].answers == ("Hello to you", "Hello yourself")


def test_every_unusable_row_is_counted_under_its_reason(load_rows, chat):
    row = {"prompt": Q, "answer_a": GOOD, "answer_b": BAD, "winner": "a"}
    changes = [{}, {"winner": "Tie"}, {"winner": None}, {"answer_b": GOOD}, {"answer_a": " "}, {"prompt": None}]
    changes.append({"answer_a": chat("One?", GOOD), "answer_b": chat("Two?", BAD)})
    data = load_rows(*(row | change for change in changes), {})
    reasons = ["tie", "no winner given", "identical sides", "empty answer", "empty prompt", "empty row"]
    assert data.dropped == dict.fromkeys([*reasons, "sides answer different prompts"], 1)
    assert (data.rows, len(data.examples)) == (8, 1)


def test_a_numeric_winner_is_refused_until_it_is_mapped(load_rows):
    rows = [{"Q": Q, "Left": GOOD, "Right": BAD, "Vote": vote} for vote in (1, "-1", 0, "skip")]
    columns = {"prompt": "Q", "answer_a": "left", "answer_b": "Right", "winner": "Vote"}
    with pytest.raises(UserError, match="line 1, field 'vote': say what '1' means"):
        load_rows(*rows, **columns)
    data = load_rows(*rows, **columns, a_wins="1", b_wins="-1", tie="0|skip")
    assert ([pair.chosen for pair in data.examples], data.dropped) == ([GOOD, BAD], {"tie": 2})


def test_negative_labels_differ_from_positive_ones(load_rows):
    rows = [{"prompt": Q, "a": GOOD, "b": BAD, "winner": vote} for vote in (-2, 2)]
    assert [pair.chosen for pair in load_rows(*rows, a_wins="-2", b_wins="2").examples] == [GOOD, BAD]


def test_rated_rows_give_every_pair_that_has_a_winner(load_rows):
    rows = [{"prompt": Q, "response": text, "rating": n} for text, n in zip("abc", (1, 5, 1), strict=True)]
    data = load_rows(rows[0], {"prompt": "Alone", "response": "x", "rating": 3}, *rows[1:])
    assert [(pair.chosen, pair.rejected) for pair in data.examples] == [("b", "a"), ("b", "c")]
    assert data.dropped == {"tie": 1, "fewer than two answers": 1}


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        ({"prompt": Q, "completion": GOOD}, Q, GOOD),
        ({"question": Q, "answer": 42}, Q, "42"),
        ({"question": Q, "context": "Noon.", "answer": GOOD}, f"{Q}\n\nNoon.", GOOD),
        ({"prompt": "Answer.", "input": Q, "output": GOOD}, f"Answer.\n\n{Q}", GOOD),
        ({"prompt": f"Say: {Q}", "input": Q, "output": GOOD}, f"Say: {Q}", GOOD),
        ({"prompt": [user(Q)], "completion": [bot(GOOD)]}, [user(Q)], GOOD),
        ({"instruction": "Answer.", "input": Q, "output": GOOD}, [user(f"Answer.\n\n{Q}")], GOOD),
        ({"messages": [user([{"type": "text", "text": Q}]), bot(GOOD)]}, [user(Q)], GOOD),
        ({"messages": [user([{"type": "text", "value": Q}]), bot(GOOD)]}, [user(Q)], GOOD),
        ({"conversations": [*map(sharegpt, [*HISTORY, bot(GOOD)])]}, HISTORY[:1], [*HISTORY[1:], bot(GOOD)]),
        ({"prompt": Q, "messages": [user(Q), bot(GOOD)]}, [user(Q)], GOOD),
        ({"text": GOOD}, "", GOOD),
        ({"text": hh([user(Q), bot(GOOD)])}, [user(Q)], GOOD),
    ],
)
def test_demonstration_layouts(load_rows, row, prompt, reply):
    data = load_rows(row)
    (demo,) = data.demonstrations()
    assert (data.kind, demo.prompt.content, demo.reply) == ("demonstrations", prompt, reply)


def test_a_few_repeated_prompts_do_not_turn_scored_demonstrations_into_preferences(load_rows):
    data = load_rows(*({"prompt": f"Q{n % 9}", "response": f"A{n}", "score": n} for n in range(10)))
    assert (data.kind, len(data.examples)) == ("demonstrations", 10)


@pytest.mark.parametrize(
    "others", [{"a": 1, "b": 2}, {"option_a": "x", "option_b": "y", "answer": "A"}, {"answers": ["x"]}, {"input": "3"}]
)
def test_columns_for_a_checkable_reward_are_not_taken_for_preferences(load_rows, others):
    assert load_rows({"prompt": Q} | others).prompts() == [Prompt(Q, others)]


def test_tools_survive_being_written_out_and_read_again(load_rows):
    (prompt,) = load_rows({"prompt": [user(Q)], "tools": [{"name": "look"}]}).prompts()
    assert prompt.content[0]["tools"] and load_rows(to_record(prompt)).prompts() == [prompt]


def test_rows_with_nothing_to_imitate_are_counted(load_rows):
    assert load_rows({"messages": HISTORY[:2]}, {"messages": [user(Q)]}).dropped == {"no reply": 1}
    rows = ({"messages": [user(question), bot(GOOD)]} for question in (Q, None))
    assert load_rows(*rows).dropped == {"empty prompt": 1}
    data = load_rows(*({"prompt": Q, "completion": text, "label": text == GOOD} for text in (GOOD, BAD)))
    assert [demo.reply for demo in data.demonstrations()] == [GOOD]
    assert data.dropped == {"labelled undesirable": 1}


def test_sharegpt_tools_take_the_form_that_templates_expect(load_rows):
    call = {"name": "look", "arguments": {"at": "sky"}}
    said = {"human": Q, "function_call": json.dumps(call), "observation": "blue", "gpt": GOOD}
    turns = [{"from": speaker, "value": text} for speaker, text in said.items()]
    (demo,) = load_rows({"conversations": turns, "tools": '[{"name": "look"}]'}).demonstrations()
    assert demo == Demonstration(
        Prompt([user(Q) | {"tools": [{"type": "function", "function": {"name": "look"}}]}]),
        [
            bot("") | {"tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": "blue"},
            bot(GOOD),
        ],
    )


def test_other_columns_reach_reward_functions_for_every_row(load_rows):
    data = load_rows({"prompt": Q, "Answer": "007"}, {"prompt": Q, "level": 2}, solution="answer")
    assert data.kind == "prompts"
    assert [prompt.columns for prompt in data.prompts()] == [
        {"answer": "007", "Answer": "007", "level": None, "solution": "007"},
        {"answer": None, "Answer": None, "level": 2, "solution": None},
    ]
    (verl,) = load_rows({"prompt": [user(Q)], "reward_model": {"ground_truth": "18"}}).prompts()
    assert verl.columns["ground_truth"] == verl.columns["solution"] == "18"


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"foo": 1, "bar": 2}, {}, "no known layout.*foo, bar"),
        ({"prompt": Q, "chosen": GOOD, "rejectd": BAD}, {}, "found chosen but no rejected.*rejectd"),
        ({"prompt": Q}, {"chosen": "best"}, "no column 'best'"),
        ({"prompt": Q}, {"question": "prompt"}, "Unknown field 'question'"),
        ({"prompt": Q, "responses": [GOOD, BAD]}, {}, "field 'responses': the answers have no order"),
        ({"prompt": Q, "responses": [GOOD, BAD], "scores": [1]}, {}, "1 values for 2 answers"),
        ({"chosen": GOOD, "rejected": BAD, "margin": "1,5"}, {}, "field 'margin': expected a number"),
        ({"chosen": GOOD, "rejected": GOOD}, {}, r"no usable rows \(identical sides: 1\)"),
        ({"messages": [{"role": "robot", "content": Q}]}, {}, "field 'messages': expected the role"),
        ({"messages": [user([{"type": "image"}])]}, {}, "only text is supported"),
        ({"messages": [user([{"type": "text", "words": Q}])]}, {}, "expected text in the part"),
        ({"prompt": Q, "completion": GOOD}, {"min_score": "high"}, "min_score.*expected a number"),
        ({"prompt": Q, "completion": GOOD}, {"min_score": "3"}, "min_score needs a column of ratings"),
        ({"question": Q, "choices": ["Red", "Blue"], "answer": "B"}, {}, "'choices' does not reach the prompt"),
        ({"prompt": Q, "completion": BAD, "rejected": True}, {}, "found rejected but no chosen"),
        ({"prompt": Q, "response": BAD, "chosen": False, "rejected": True}, {}, "'response' may hold an answer"),
        ({"prompt": Q, "image": "sky.png"}, {}, "'image' does not reach the prompt. Write it in"),
        ({"prompt": Q, "chat_template_kwargs": "off"}, {}, "field 'chat_template_kwargs': expected"),
    ],
)
def test_what_cannot_be_understood_is_refused_with_the_cause(load_rows, row, columns, message):
    with pytest.raises(UserError, match=message):
        load_rows(row, **columns)


def test_replies_that_mostly_repeat_their_prompt_lose_the_repeat(load_rows):
    rows = [("It was", "It was fine"), ("We ate ", "We ate."), ("So", "So"), ("Then", " we left"), ("I", "I sat")]
    data = load_rows(*({"prompt": prompt, "completion": text} for prompt, text in rows), repeat="cut")
    expected = [("It was", " fine"), ("We ate", "."), ("Then", " we left"), ("I", " sat")]
    assert [(demo.prompt.content, demo.reply) for demo in data.examples] == expected
    assert data.dropped == {"empty answer": 1}


def test_json_in_a_reply_stays_text_unless_the_column_holds_messages(load_rows):
    for texts in ([json.dumps(bot(GOOD)), GOOD, BAD], ['{"name": "Ada", "role": "user"}'], ['[{"value": 3}]']):
        assert [demo.reply for demo in load_rows(*({"prompt": Q, "completion": t} for t in texts)).examples] == texts


def test_the_older_openai_form_of_tools_reads_as_the_newer(load_rows):
    call, function = {"name": "look", "arguments": '{"at": "sky"}'}, {"name": "look"}
    older = load_rows({"messages": [user(Q), bot(None) | {"function_call": call}], "functions": [function]})
    newer = load_rows({"messages": [user(Q), bot(None) | {"tool_calls": [call]}], "tools": [function]})
    assert older.examples == newer.examples
    assert older.examples[0].reply[0]["tool_calls"] and older.examples[0].prompt.content[0]["tools"]


def test_half_an_emoji_in_another_column_can_be_written_out(load_rows):
    (prompt,) = load_rows({"prompt": Q, "notes": ["cut \ud83d"]}).prompts()
    assert b"cut \\\\ud83d" in json.dumps(to_record(prompt), ensure_ascii=False).encode()


@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "tool_calls": [{"name": "f", "parameters": {"x": 1}}]},
        {"role": "assistant", "tool_calls": [{"name": "f", "args": {"x": 1}}]},
        {"role": "tool_call", "content": '{"name": "f", "arguments": {"x": 1}}'},
    ],
)
def test_a_tool_call_keeps_its_arguments_in_every_dialect(load_rows, chat, call):
    turns = [*chat("Go"), call, {"role": "tool_response", "content": {"y": 2}}, {"role": "Chatbot", "content": "Done"}]
    called, result, _ = load_rows({"messages": turns}).examples[0].reply
    assert called["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
    assert result == {"role": "tool", "content": '{"y": 2}'}


def test_a_system_prompt_may_come_in_parts(load_rows, chat):
    data = load_rows({"system": [{"text": "Be "}, {"type": "text", "text": "brief."}], "messages": chat("Hi", "Ho")})
    assert data.examples[0].prompt.content == chat("Hi", system="Be brief.")


def test_a_history_that_does_not_say_who_spoke_is_refused(load_rows):
    with pytest.raises(UserError, match=r"field 'history': expected messages or \[prompt, reply\] pairs"):
        load_rows({"prompt": "And?", "history": ["Hi", "Ho"]})
