import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from rlhf.errors import UserError
from rlhf.runs.lineage import read_lineage
from tests import tiny


def weights(folder):
    return load_file(folder / "model.safetensors")


def identical(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


@pytest.fixture(scope="module")
def finished(jobs, tmp_path_factory):
    return rlhf.sft(**jobs["sft"], save_every=1, out=tmp_path_factory.mktemp("sft"))


@pytest.mark.parametrize(
    ("command", "lora_rank"), [("sft", 4), ("sft", 0), ("dpo", 4), ("reward", 4), ("ppo", 4), ("grpo", 0)]
)
def test_a_live_run_exports_what_a_run_that_ended_there_would(jobs, command, lora_rank, tmp_path):
    settings = jobs[command] | {"lora_rank": lora_rank, "schedule": "constant", "held_out": 0, "save_every": 1}
    short, live, exports = getattr(rlhf, command)(**settings | {"steps": 2}, out=tmp_path / "short"), tmp_path / "l", []
    getattr(rlhf, command)(**settings, out=live, callbacks=[lambda metrics: exports.append(rlhf.export(live))])
    assert [each.name for each in exports] == ["step-1", "step-2", "step-3"]
    identical(exports[1], short.model)
    assert (exports[1] / "config.json").read_text() == (short.model / "config.json").read_text()
    assert read_lineage(str(exports[1])).seen >= read_lineage(str(short.model)).seen > set()
    identical(rlhf.export(live, checkpoint=2, out=tmp_path / "by-number"), short.model)


def test_the_best_weights_are_those_that_the_run_itself_exports(rl, tmp_path):
    result = rlhf.grpo(**rl | {"learning_rate": 0.04}, kl_budget=0.1, held_out=0.4, eval_every=1, out=tmp_path)
    best = rlhf.export(tmp_path, checkpoint="best")
    identical(best, result.model)
    assert read_lineage(str(best)).seen == read_lineage(str(result.model)).seen
    with pytest.raises(AssertionError):
        identical(rlhf.export(tmp_path), result.model)


def test_an_adapter_gives_peft_the_merged_model_and_a_type_can_be_chosen(finished, tmp_path):
    assert main(["export", str(finished.out), "--adapter-only", "--out", str(tmp_path / "adapter")]) == 0
    ids = torch.tensor([tiny.transcripts()[0].ids])
    adapted, merged = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), tiny.stock(finished.model).cpu()
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)
    half = weights(rlhf.export(finished.out, dtype="fp16", out=tmp_path / "half"))
    assert {each.dtype for each in half.values()} == {torch.float16}
    torch.testing.assert_close(half, weights(finished.model), atol=2e-3, rtol=2e-3, check_dtype=False)


def test_an_edited_config_does_not_change_what_a_checkpoint_means(jobs, model, tmp_path):
    result = rlhf.sft(**jobs["sft"], out=tmp_path)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("lora_alpha: null", "lora_alpha: 3"))
    identical(rlhf.export(tmp_path), result.model)
    config.write_text(config.read_text().replace(jobs["sft"]["model"], model(seed=1)))
    with pytest.raises(UserError, match="belong to another model"):
        rlhf.export(tmp_path, out=tmp_path / "other")


def test_what_cannot_be_exported_is_refused_and_no_file_is_replaced(finished, jobs, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    whole = rlhf.sft(**jobs["sft"], lora_rank=0, out=tmp_path / "whole").out
    for run, settings, cause in [
        (finished.out, {"out": tmp_path}, "is not empty"),
        (finished.out, {"checkpoint": 1}, "only step-00000002, step-00000003"),
        (finished.out, {"checkpoint": "best"}, "only RL keeps its best weights"),
        (finished.out / "checkpoints" / "step-00000002", {"checkpoint": 3}, "names a checkpoint already"),
        (finished.model, {}, "neither a run's folder"),
        (whole, {"adapter_only": True}, "has no adapter"),
    ]:
        with pytest.raises(UserError, match=cause):
            rlhf.export(run, **settings)
    assert (tmp_path / "mine.txt").read_text() == "mine"


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hub on this machine, which the real client talks to. Yields the requests that it got."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.path, body))
            files = json.loads(body)["files"] if "/preupload/" in self.path else []
            answer = {
                "url": f"{address}/me/model",
                "files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files],
                "commitUrl": f"{address}/me/model/commit/1",
                "commitOid": "1",
            }
            self.send_response(403 if b"theirs" in body[:200] else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield requests
        server.shutdown()


def test_an_export_is_pushed_only_when_asked_and_to_a_private_repository(finished, hub, tmp_path):
    rlhf.export(finished.out, out=tmp_path / "local")
    assert not hub
    out = rlhf.export(finished.out, out=tmp_path / "pushed", push_to_hub="me/model")
    created = json.loads(hub[0][1])
    assert created["name"] == "model" and (created.get("private") or created["visibility"] == "private")
    lines = [json.loads(line) for path, body in hub if "/commit/" in path for line in body.splitlines()]
    assert {line["value"]["path"] for line in lines if line["key"] == "file"} == {file.name for file in out.iterdir()}
    assert str(tmp_path.parent) not in "".join(file.read_text() for file in (*out.glob("*.json"), out / "README.md"))

    with pytest.raises(UserError, match="cannot push to theirs/model"):
        rlhf.export(finished.out, out=tmp_path / "refused", push_to_hub="theirs/model")
    assert not (tmp_path / "refused").exists()
