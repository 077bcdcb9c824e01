import gzip
import json
import subprocess
import sys

import datasets
import pytest

from rlhf.data import load
from rlhf.data.tables import MAX_ROW_CHARACTERS
from rlhf.errors import UserError

ROWS = [
    {"prompt": "Bond's number?", "chosen": "007", "rejected": "None"},
    {"prompt": 'Two\nlines, "quoted"; café', "chosen": "NA", "rejected": "1.50"},
    {"prompt": "When?", "chosen": "2024-01-02", "rejected": "true"},
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'prompt,chosen,rejected\nBond\'s number?,007,None\n"Two\nlines, ""quoted""; café",NA,1.50\n'
CSV += "When?,2024-01-02,true\n"


def with_delimiter(delimiter):
    return CSV.replace(", ", "\0").replace(",", delimiter).replace("\0", ", ")


def texts(data):
    return [{"prompt": p.prompt.content, "chosen": p.chosen, "rejected": p.rejected} for p in data.examples]


FILES = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=1),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "clean.csv": CSV,
    "WINDOWS.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": with_delimiter(";"),
    "excel.csv": "sep=;\n" + with_delimiter(";"),
    "tabs.tsv": with_delimiter("\t"),
    "headers.csv": CSV.replace("prompt,chosen,rejected", " Prompt, CHOSEN ,Rejected ,,"),
    "typed.csv": with_delimiter(", "),
    "blanks.csv": "\n,,\n" + CSV.replace("None\n", "None\n\n,,\n"),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_text_files_read_alike_however_they_were_saved(tmp_path, name, zipped):
    path = tmp_path / (name + ".gz" * zipped)
    path.write_bytes(gzip.compress(FILES[name].encode()) if zipped else FILES[name].encode())
    data = load(str(path))
    assert (texts(data), data.rows, data.dropped) == (ROWS, 3, {})


def test_a_reply_in_a_cell_keeps_its_leading_space(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,chosen,rejected\nThe sky is, blue, green\n")
    assert load(str(tmp_path / "rows.csv")).comparisons()[0].answers == (" blue", " green")


def test_spaces_after_the_commas_are_no_part_of_cells_beside_quoted_ones(tmp_path):
    (tmp_path / "rows.csv").write_text('prompt, chosen, rejected\nSky?, Blue,"Red,or green"\n')
    assert load(str(tmp_path / "rows.csv")).comparisons()[0].answers == ("Blue", "Red,or green")


def test_parquet_and_saved_folders_read_like_text(tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=table, test=table.select([2])).save_to_disk(tmp_path / "two")
    for name in ("rows.parquet", "one", "two"):
        assert texts(load(str(tmp_path / name))) == ROWS
    assert texts(load(str(tmp_path / "two"), split="test")) == ROWS[2:]
    with pytest.raises(UserError, match="train, test"):
        load(str(tmp_path / "two"), split="dev")
    with pytest.raises(UserError, match="no split named"):
        load(str(tmp_path / "rows.parquet"), split="test")


def test_values_of_mixed_types_come_back_from_datasets_as_they_were_written(tmp_path):
    turns = [{"role": "user", "content": "Hi", "name": "A"}], [{"role": "user", "content": "Ho"}]
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in zip(turns, (4, "four"), strict=True)]
    features = datasets.Features(prompt=datasets.List(datasets.Json()), answer=datasets.Json())
    table = datasets.Dataset.from_list(rows, features)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in ("rows.parquet", "saved"):
        assert [{"prompt": each.content, **each.columns} for each in load(str(tmp_path / name)).prompts()] == rows


def test_a_hub_name_goes_to_datasets_with_its_subset_and_split(monkeypatch):
    calls = []

    def load_dataset(name, subset, split):
        calls.append((name, subset, split))
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert texts(load("someone/pairs:main", split="test[:3]")) == ROWS
    assert calls == [("someone/pairs", "main", "test[:3]")]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_spell_a_conversation(tmp_path, chat, spell):
    path = tmp_path / "rows.tsv"
    path.write_text(f"prompt\tanswer\n{spell(chat('Hi'))}\t007\n")
    (prompt,) = load(str(path)).prompts()
    assert (prompt.content, prompt.columns) == (chat("Hi"), {"answer": "007"})


BAD_FILES = [
    ("a.jsonl", JSONL + '\n{"prompt": "x",\n', "a.jsonl, line 5: not valid JSON"),
    ("a.jsonl", JSONL + "7\n", "line 4: expected an object"),
    ("a.jsonl", JSONL + '{"prompt": "x", "chosen": "y"}', "line 4, field 'rejected': missing"),
    ("a.jsonl", JSONL + '{"prompt": "x", "chosen": [1], "rejected": "z"}', "line 4, field 'chosen'"),
    ("a.jsonl", JSONL + '{"prompt": "\\ud83d", "chosen": "y", "rejected": "z"}', "line 4, field 'prompt'"),
    ("a.jsonl", JSONL + "x" * (MAX_ROW_CHARACTERS + 9), "line 4: the row is over the limit"),
    ("a.json", json.dumps([*ROWS, {"prompt": "x" * MAX_ROW_CHARACTERS}]), "row 4: the row is over the limit"),
    ("a.json", '[\n{"prompt": "x"},\n{"prompt": }]', "line 3: not valid JSON"),
    ("a.jsonl", "\n", "has no rows"),
    ("a.csv", CSV + "a,b,c,d\n", "line 6: 4 cells"),
    ("a.csv", CSV + 'a,"b,c\nd,e,f\n', "line 6: unexpected end"),
    ("a.csv", "prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
    ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
    ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "Cannot read"),
    ("a.parquet", "text", "Cannot read"),
    ("a.xlsx", "text", "save it as one of"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        load(str(path))


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UserError, match="No such file"):
        load("data/missing.jsonl")


def test_inspecting_a_text_file_imports_no_heavy_library(tmp_path):
    (tmp_path / "rows.jsonl").write_text(JSONL)
    script = (
        "import sys; from rlhf.data import inspect, load; inspect(load(sys.argv[1]), None, 9); "
        "assert not {'torch', 'transformers', 'trl', 'datasets'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "rows.jsonl"], check=True)


@pytest.mark.parametrize("title", ["Ratings, week 3\n", "Ratings;;\n\n", '"Exported today"\nby the team\n'])
def test_title_lines_above_the_header_are_skipped_and_line_numbers_stay_true(tmp_path, title):
    table = "Prompt;Chosen;Rejected\nQ;good;bad\n"
    (tmp_path / "clean.csv").write_text(table)
    (tmp_path / "titled.csv").write_text(title + table)
    assert load(str(tmp_path / "titled.csv")).examples == load(str(tmp_path / "clean.csv")).examples
    (tmp_path / "titled.csv").write_text(title + table + "Q;short\n")
    with pytest.raises(UserError, match=f"line {title.count(chr(10)) + 3}: 2 cells"):
        load(str(tmp_path / "titled.csv"))


def replies(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    return [demo.reply for demo in load(tmp_path / name).demonstrations()]


def test_quotes_in_a_tsv_file_are_text_unless_it_was_written_with_quoting(tmp_path):
    header = "prompt\tcompletion\n"
    assert replies(tmp_path, "a.tsv", header + 'A\t"Hi," he said\nB\t"Ho"\n') == ['"Hi," he said', '"Ho"']
    assert replies(tmp_path, "a.tsv", header + 'A\t"""Hi,"" he said"\nB\tHo\n') == ['"Hi," he said', "Ho"]
    with pytest.raises(UserError, match="line 3: a quotation mark may be text"):
        replies(tmp_path, "a.tsv", header + 'A\tfine\nB\t"Never closed\nC\tA 9"\n')


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Question\tAnswer\nSky?\tBlue\n", ["Blue"]),
        ("prompt,completion\nSky?,Blue\n", ["Blue"]),
        ('{"prompt": "Sky?", "completion": "Blue"}\n', ["Blue"]),
        ("Text, they say, is text\n\tand so is this\n", ["Text, they say, is text", "\tand so is this"]),
    ],
)
def test_a_txt_file_is_plain_text_unless_it_holds_a_table(tmp_path, content, expected):
    assert replies(tmp_path, "a.txt", content) == expected


def test_a_txt_table_with_unknown_columns_is_not_trained_as_text(tmp_path):
    with pytest.raises(UserError, match=r"no known layout.*ask, tell"):
        replies(tmp_path, "a.txt", "ask\ttell\nSky?\tBlue\n")


@pytest.mark.parametrize(("name", "count"), [("a.jsonl", 1), ("a.jsonl", 2), ("a.json", 2)])
def test_a_line_may_be_a_bare_conversation(tmp_path, chat, name, count):
    assert replies(tmp_path, name, (json.dumps(chat("Hi", "Ho")) + "\n") * count) == ["Ho"] * count


def test_a_title_and_a_column_without_a_header_are_named(tmp_path):
    (tmp_path / "a.csv").write_text("Week 3\n,prompt,completion\n0,Sky?,Blue\n")
    assert load(tmp_path / "a.csv").unused == ("the column column_1", "the title 'Week 3'")
    (tmp_path / "a.csv").write_text(",chosen,rejected\nSky?,Blue,Red\n")
    with pytest.raises(UserError, match="prompt=column_1"):
        load(tmp_path / "a.csv")
    assert load(tmp_path / "a.csv", columns={"prompt": "column_1"}).prompts()[0].content == "Sky?"


def test_lists_that_numpy_printed_without_commas_keep_their_items(tmp_path, chat):
    rows = [{"prompt": chat("It's 1 [2]", 'Say "a" "b"', "Hm"), "responses": ["x", "y' 'z"], "scores": [-1.0, 2.0]}]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    (pair,) = load(tmp_path / "a.csv").examples
    assert (pair.prompt.content, pair.chosen, pair.rejected) == (rows[0]["prompt"], "y' 'z", "x")


def test_the_header_of_a_second_file_joined_to_the_first_is_no_row(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\nOne?,1\n" * 2, encoding="utf-8")
    data = load(tmp_path / "a.csv")
    assert ([demo.reply for demo in data.examples], data.unused) == (["1", "1"], ("the repeats of the header",))
