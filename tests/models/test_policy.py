import peft
import pytest
import torch

from rlhf.data import Renderer
from rlhf.errors import UserError
from rlhf.generation import Sampler
from rlhf.models import Lora, Policy, Reference
from rlhf.models.memory import Memory
from rlhf.models.packing import PrefixTree, packed_length
from tests import tiny
from tests.tiny import FAST, STOCK


def gradients(loss, named):
    named = dict(named)
    grads = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
    return {name: grad.to_dense() for name, grad in zip(named, grads, strict=True)}


def trained(model):
    return [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    scale = max(float(grad.abs().max()) for grad in theirs.values())
    assert scale > 0
    torch.testing.assert_close(ours, theirs, atol=1e-4 * scale, rtol=1e-3)


def weighted(logprobs):
    return logprobs @ torch.linspace(-1, 2, len(logprobs), device=logprobs.device)


@pytest.mark.parametrize("family", FAST | STOCK)
def test_a_batch_gives_the_values_and_gradients_of_each_sequence_alone(model, family):
    policy, oracle = Policy.load(model(family), tiny.compute(), lora_rank=0), tiny.stock(model(family))
    assert set(policy.backbone.switched_off) == ({"Prefix sharing"} if family in STOCK else set())
    ours = policy.read(tiny.transcripts(), 0.7)[0]
    theirs = torch.cat([tiny.stock_logprobs(oracle, each, 0.7) for each in tiny.transcripts()])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert_same(gradients(weighted(ours), trained(policy.model)), gradients(weighted(theirs), trained(oracle)))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen2", "phi3", "lfm2", "falcon"])
@pytest.mark.parametrize("folded", [True, False])
def test_lora_equals_pefts_own_layers(model, family, folded, tmp_path, monkeypatch):
    monkeypatch.setattr(Memory, "can_fold", lambda self, size: folded)
    policy = Policy.load(model(family), tiny.compute(), lora_rank=4)
    assert policy.backbone.mode.folded == folded
    tiny.disturb(policy.weights.trainable)
    policy.weights.save_adapter(tmp_path)
    oracle = peft.PeftModel.from_pretrained(tiny.stock(model(family)), tmp_path, is_trainable=True).eval()
    ours = policy.read(tiny.transcripts())[0]
    theirs = torch.cat([tiny.stock_logprobs(oracle, each) for each in tiny.transcripts()])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    expected = gradients(weighted(theirs), trained(oracle.get_base_model()))
    assert_same(gradients(weighted(ours), trained(policy.model)), expected)


def test_wide_layers_and_long_sequences_take_other_kernels_to_the_same_result(model):
    folder = model(hidden_size=128, intermediate_size=256, initializer_range=0.05, max_position_embeddings=2048)
    policy, oracle = Policy.load(folder, tiny.compute(), lora_rank=0), tiny.stock(folder)
    long = tiny.Transcript(tuple(torch.randint(4, 200, (1300,)).tolist()), ((1250, 1300),))
    ours, theirs = policy.read([long])[0], tiny.stock_logprobs(oracle, long)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert_same(gradients(weighted(ours), trained(policy.model)), gradients(weighted(theirs), trained(oracle)))


def test_a_shared_prefix_stands_once_in_the_row():
    sequences = [(1, 2, 3, 4), (1, 2, 5), (1, 2, 3, 4), (1, 2), (9,), (1, 2, 3, 7, 8)]
    pack = PrefixTree(sequences)
    assert len(pack.tokens) == packed_length(sequences) == 8
    for ids, path in zip(sequences, pack.paths, strict=True):
        assert tuple(pack.tokens[path].tolist()) == ids
        assert pack.positions[path].tolist() == list(range(len(ids)))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_the_pad_id_changes_no_result(model, family):
    # The text holds the ids that the models take for padding and for the end.
    batch = [*tiny.transcripts(), tiny.Transcript((9, 0, 1, 0, 1, 7, 0), ((2, 7),))]
    folders = model(family), model(family, pad_token_id=0)
    first, second = (Policy.load(folder, tiny.compute()) for folder in folders)
    second.model.load_state_dict(first.model.state_dict())
    assert all(map(torch.equal, first.logprobs(batch), second.logprobs(batch)))
    expected = tiny.stock_logprobs(tiny.stock(folders[0]), batch[-1])
    torch.testing.assert_close(first.logprobs(batch)[-1], expected.cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_activation_checkpointing_changes_no_sample_or_gradient_and_stores_less(model, family):
    results = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        policy = Policy.load(model(family), tiny.compute(activation_checkpointing=checkpointing), lora_rank=4)
        tiny.disturb(policy.weights.trainable)
        stored = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=stored: s.append(t.numel()) or t, lambda t: t):
            loss = weighted(policy.read(tiny.transcripts())[0])
        replies = Sampler(policy).sample([(5, 6, 7)] * 3, [0, 1, 2], max_new_tokens=6)
        results.append((gradients(loss, trained(policy.model)), [reply.ids for reply in replies], sum(stored)))
    assert_same(results[1][0], results[0][0])
    assert results[1][1] == results[0][1]
    assert results[1][2] < results[0][2] / 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_frozen_weights_stay_identical_and_the_export_is_the_policy(model, family, precision, tmp_path):
    policy = Policy.load(model(family), tiny.compute(precision=precision), lora_rank=4)
    frozen = {name: w.clone() for name, w in policy.model.named_parameters() if not w.requires_grad}
    before = policy.logprobs(tiny.transcripts())
    tiny.disturb(policy.weights.trainable)
    Sampler(policy).sample([(5, 6)], [0], max_new_tokens=3)
    policy.save(tmp_path)
    assert all(torch.equal(weight, frozen[name]) for name, weight in policy.model.named_parameters() if name in frozen)
    assert all(map(torch.equal, Reference(policy, adapter_off=True).logprobs(tiny.transcripts()), before))

    ours, exported = torch.cat(policy.logprobs(tiny.transcripts())), tiny.stock(tmp_path)
    theirs = torch.cat([tiny.stock_logprobs(exported, each) for each in tiny.transcripts()]).cpu()
    assert (
        (ours - theirs).abs().mean() < (1e-5 if precision == "fp32" else 0.03) < (ours - torch.cat(before)).abs().mean()
    )


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_a_frozen_copy_in_bf16_is_exactly_the_policy_at_its_start(model, family, tmp_path):
    folder, bf16 = tiny.in_bf16(model(family, tie_word_embeddings=True), tmp_path), tiny.compute(precision="bf16")
    policy, frozen = Policy.load(folder, bf16, lora_rank=0), Policy.load(folder, bf16, as_reference=True)
    assert all(map(torch.equal, policy.logprobs(tiny.transcripts()), frozen.logprobs(tiny.transcripts())))


@pytest.mark.parametrize(("family", "tied"), [("phi", False), ("llama", True)])
def test_trained_token_rows_reach_the_head_and_the_export(model, family, tied, tmp_path):
    folder = model(family, tie_word_embeddings=tied)
    frozen = tiny.stock(folder).requires_grad_(False)
    policy = Policy(frozen, Renderer(tiny.tokenizer()), tiny.compute(), Lora(2), (5, 6))
    transcript = tiny.Transcript((5, 7, 6, 5, 9), ((1, 5),))
    policy.read([transcript])[0].sum().backward()
    assert all(weight.grad.any() for name, weight in policy.weights.trainable.items() if "token" in name)
    tiny.disturb(policy.weights.trainable, 0.2)
    policy.save(tmp_path)
    expected = tiny.stock_logprobs(tiny.stock(tmp_path), transcript)
    torch.testing.assert_close(policy.read([transcript])[0], expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_as_the_start_is_part_of_the_reference(model, tmp_path):
    first = Policy.load(model(), tiny.compute(), lora_rank=4)
    tiny.disturb(first.weights.trainable)
    first.weights.save_adapter(tmp_path)
    second = Policy.load(str(tmp_path), tiny.compute(), lora_rank=2)
    tiny.disturb(second.weights.trainable)
    reference = Reference(second, adapter_off=True).logprobs(tiny.transcripts())
    torch.testing.assert_close(reference, first.logprobs(tiny.transcripts()), atol=1e-4, rtol=1e-4)


def test_the_exact_kl_equals_the_sum_over_the_vocabulary(model, tmp_path):
    policy = Policy.load(model("gpt2"), tiny.compute(), lora_rank=4)
    reference, transcript = Reference(policy, adapter_off=True), tiny.transcripts()[1]
    assert reference.contrast(policy, [transcript], 0.7)[0][:, 0].abs().max() == 0
    tiny.disturb(policy.weights.trainable)
    policy.save(tmp_path)
    ids, ((start, end),) = torch.tensor([transcript.ids], device=tiny.DEVICE), transcript.spans
    ours, theirs = (
        (tiny.stock(folder)(ids).logits[0, start - 1 : end - 1] / 0.7).log_softmax(-1)
        for folder in (tmp_path, model("gpt2"))
    )
    expected = (ours.exp() * (ours - theirs)).sum(1).cpu()
    torch.testing.assert_close(reference.contrast(policy, [transcript], 0.7)[0][:, 0], expected, atol=1e-4, rtol=1e-3)


def test_the_probe_catches_a_window_that_the_config_misreports(model):
    # Llama ignores this key, and the packed path would obey it.
    policy = Policy.load(model(sliding_window=50), tiny.compute())
    long = tiny.transcripts()[3]
    expected = tiny.stock_logprobs(tiny.stock(model(sliding_window=50)), long).cpu()
    torch.testing.assert_close(policy.logprobs([long])[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "options"), [("bert", {"labels": ["x"]}), ("llama", {"labels": ["x"]})])
def test_a_model_that_is_not_a_language_model_is_refused(model, family, options):
    with pytest.raises(UserError, match="not a causal language model"):
        Policy.load(model(family, **options), tiny.compute())
