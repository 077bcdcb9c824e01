import io
import json

from rich.console import Console

from rlhf.data import Renderer, inspect

ROWS = [
    {"prompt": "Long?", "chosen": "word " * 99, "rejected": "no"},
    {"prompt": "Same?", "chosen": "yes", "rejected": "yes"},
    {"prompt": "Sky?", "chosen": "It is blue", "rejected": "Red"},
    {"prompt": "Sea?", "chosen": "Blue", "rejected": "It is red"},
]


def shown(inspection):
    console = Console(file=io.StringIO(), width=200)
    console.print(inspection)
    return console.file.getvalue()


def test_every_row_is_kept_or_dropped_with_a_reason(load_rows, tokenizer_named):
    report = inspect(load_rows(*ROWS), Renderer(tokenizer_named("gpt2")), 50).to_json()
    assert (report["kind"], report["rows"], report["kept"]) == ("preferences", 4, 2)
    assert report["dropped"] == {"identical sides": 1, "too long": 1}
    assert report["examples"] == ROWS[2:]
    assert (report["longer_wins"], report["lengths"]["min"], report["lengths"]["max"]) == (0.5, 4, 6)


def test_without_a_model_nothing_is_too_long(load_rows):
    report = inspect(load_rows(*ROWS), None, 50).to_json()
    assert (report["kept"], report["length_unit"], report["longer_wins"]) == (3, "characters", 2 / 3)


def test_the_example_is_the_models_text_with_its_targets_marked(load_rows, tokenizer_named, chat):
    data = load_rows({"messages": chat("Hi", "one", "And?", "two")})
    text = shown(inspect(data, Renderer(tokenizer_named("instruct")), 99))
    assert "assistant\n⟦one<|im_end|>⟧\n<|im_start|>user\nAnd?" in text
    assert text.endswith("assistant\n⟦two<|im_end|>⟧\n")


def test_users_text_stays_text(load_rows, tokenizer_named):
    data = load_rows({"prompt": "[/bold] :smile: \x1b[2J\x9b", "[red]\x07": float("nan")})
    for renderer in (None, Renderer(tokenizer_named("gpt2"))):
        inspection = inspect(data, renderer, 99)
        text = shown(inspection)
        assert "[/bold] :smile:" in text
        assert "[red]" in text
        assert not {"\x1b", "\x9b", "\x07"} & set(text)
        json.dumps(inspection.to_json(), allow_nan=False)
