import json

import datasets
import pyarrow.parquet
import pytest

from rlhf.data import load
from rlhf.errors import UserError


def write(folder, files):
    """A list stands for a JSONL file of these prompts."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rows = content if isinstance(content, str) else (json.dumps({"prompt": text}) + "\n" for text in content)
        (folder / name).write_text("".join(rows))
    return folder


def prompts(data):
    return [prompt.content for prompt in data.prompts()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,completion\nCode?,0042\nDiet?,None\n"),
        ("a.jsonl", '{"prompt": "Day?", "completion": "2021-03-04"}\n'),
    ],
)
def test_a_file_reads_alike_in_a_folder_and_by_name(tmp_path, name, content):
    write(tmp_path, {name: content})
    assert load(tmp_path).examples == load(tmp_path / name).examples


def test_a_folder_gives_all_its_files_except_those_of_other_splits(tmp_path):
    write(tmp_path, {"a.jsonl": ["one"], "b.csv": "prompt\ntwo\n", "more/c.jsonl": ["three"], "dev.jsonl": ["four"]})
    data = load(tmp_path)
    assert (prompts(data), data.unused) == (["one", "two", "three"], ("the file dev.jsonl",))
    assert prompts(load(tmp_path, split="validation")) == ["four"]
    with pytest.raises(UserError, match="validation, train"):
        load(tmp_path, split="test")


def test_evaluation_rows_are_not_read_in_place_of_a_file_that_cannot_be(tmp_path):
    write(tmp_path, {"eval.jsonl": ["one"], "everything.xlsx": "", "README.md": "---\nlicense: mit\n---\n"})
    with pytest.raises(UserError, match=r"everything\.xlsx is not in it"):
        load(tmp_path)
    assert prompts(load(tmp_path, split="test")) == ["one"]
    (tmp_path / "linked.jsonl").symlink_to(write(tmp_path, {".store/x": ["two"]}) / ".store/x")
    assert prompts(load(tmp_path)) == ["two"]


def test_a_slice_of_a_split_is_as_in_datasets(tmp_path):
    write(tmp_path, {"train-1.jsonl": [*"abc"], "train-2.jsonl": [*"def"], "test.jsonl": [*"gh"]})
    assert prompts(load(tmp_path, split="train[2:-1]+test[:50%]")) == [*"cdeg"]


def test_a_subset_of_a_folder_is_the_one_that_its_card_names(tmp_path):
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/*.jsonl\n" for name in ("cats", "dogs"))
    write(tmp_path, {"README.md": f"---\nconfigs:\n{configs}---\n", "cats/x.jsonl": ["Purr"], "dogs/x.jsonl": ["007"]})
    data = load(f"{tmp_path}:dogs")
    assert (prompts(data), data.unused) == (["007"], ("the file cats/x.jsonl",))
    for source in (str(tmp_path), f"{tmp_path}:birds"):
        with pytest.raises(UserError, match=r"cats.*dogs"):
            load(source)


def test_several_sources_are_read_in_turn_each_in_its_own_layout(tmp_path):
    write(tmp_path, {"a.csv": "ask,output\nOne?,1\n", "b.csv": "prompt,chosen,rejected\nTwo?,2,3\nSame?,4,4\n"})
    data = load([tmp_path / "a.csv", tmp_path / "b.csv"], columns={"prompt": "ask"})
    assert [(demo.prompt.content, demo.reply) for demo in data.demonstrations()] == [("One?", "1"), ("Two?", "2")]
    assert (data.rows, data.dropped) == (3, {"identical sides": 1})
    with pytest.raises(UserError, match=r"not preferences.*prompt and completion \(.*a.csv\)"):
        data.comparisons()


def test_the_answers_to_a_prompt_may_lie_in_several_files(tmp_path):
    write(tmp_path, {f"{n}.csv": f"prompt,response,score\nSky?,answer {n},{n}\n" for n in (1, 2)})
    (pair,) = load([tmp_path / "1.csv", tmp_path / "2.csv"]).examples
    assert (pair.chosen, pair.rejected) == ("answer 2", "answer 1")


def saved(table, folder):
    table.to_parquet(folder / "rows.parquet")
    table.save_to_disk(folder / "saved")
    return folder / "rows.parquet", folder / "saved"


def test_a_class_label_is_read_by_its_name(tmp_path):
    rows = [{"prompt": "Sky?", "answer_1": "Blue", "answer_2": "Red", "winner": n} for n in (0, 1, -1)]
    table = datasets.Dataset.from_list(rows)
    for source in saved(table.cast_column("winner", datasets.ClassLabel(names=["answer_1", "answer_2"])), tmp_path):
        data = load(source)
        assert ([pair.chosen for pair in data.examples], data.dropped) == (["Blue", "Red"], {"no winner given": 1})
    for source in saved(table.cast_column("winner", datasets.ClassLabel(names=["top", "low"])), tmp_path):
        for labels in ({"a_wins": "top", "b_wins": "low"}, {"a_wins": "0", "b_wins": "1"}):
            assert [pair.chosen for pair in load(source, columns=labels).examples] == ["Blue", "Red"]


def test_a_class_named_bad_is_not_imitated_whatever_its_number(tmp_path):
    table = datasets.Dataset.from_list([{"prompt": "Sky?", "completion": a, "label": n} for n, a in enumerate("xy")])
    for source in saved(table.cast_column("label", datasets.ClassLabel(names=["good", "bad"])), tmp_path):
        assert [demo.reply for demo in load(source).demonstrations()] == ["x"]


def test_arrow_adds_no_keys_of_other_rows_to_tools_or_their_calls(tmp_path, load_rows, chat):
    def row(argument):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {argument: 1}}]}
        tool = {"name": "f", "parameters": {"properties": {argument: {"type": "integer"}}}}
        return {"messages": [*chat("Go"), call], "tools": [tool], "chat_template_kwargs": {argument: True}}

    rows = [row("width"), row("depth")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    read, expected = (
        [(d.prompt.content, d.reply) for d in x.examples] for x in (load(tmp_path / "a.parquet"), load_rows(*rows))
    )
    assert read == expected


@pytest.mark.parametrize("name", ["Test.jsonl", "testset.jsonl", "held-out.jsonl", "Holdout/a.jsonl"])
def test_evaluation_rows_are_left_out_however_their_file_is_spelled(tmp_path, name):
    data = load(write(tmp_path, {"latest.jsonl": ["one"], "values.jsonl": ["two"], name: ["three"]}))
    assert (prompts(data), data.unused) == (["one", "two"], (f"the file {name}",))
    assert prompts(load(tmp_path, split="test")) == ["three"]
