"""A tiny random transformer with a vocabulary of a few words, and the real online loop around it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rlhf.algorithms import Algorithm
from rlhf.data import EncodedPrompt, Renderer, Transcript
from rlhf.distributed.cluster import Cluster
from rlhf.generation import Sampler
from rlhf.models import Compute, Lora, Policy, Reference
from rlhf.models.critic import SharedCritic
from rlhf.rollout import Task
from rlhf.train.kl_control import KLControl
from rlhf.train.language import LanguageAgent, PromptSource
from rlhf.train.online import OnlineLoop
from rlhf.train.update import ParameterGroup, Updater, linear_decay


@dataclass(frozen=True)
class Training:
    algorithm: Algorithm
    steps: int
    prompts_per_step: int
    samples_per_prompt: int
    learning_rate: float  # it decays to zero over the steps
    kl_coef: float = 0.0


class TinyModel:
    """A policy and its reference on the real engine and the best device. The first word is the stop token."""

    def __init__(self, words: Sequence[str], seed: int, layers: int = 2) -> None:
        tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token=words[1]))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0]))
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers, "num_attention_heads": 4}
        torch.manual_seed(seed)
        self.stock = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), initializer_range=0.1, **sizes)).eval()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        compute = Compute(device, "fp32", micro_batch_tokens=8192, say=print)
        copies = (copy.deepcopy(self.stock).to(device).requires_grad_(False) for _ in range(2))
        self.policy = Policy(next(copies), renderer, compute, Lora(0))
        self.reference = Reference(Policy(next(copies), renderer, compute), adapter_off=False)

    def stock_model(self) -> Any:
        """The policy's present weights in an unmodified model."""
        self.stock.load_state_dict(self.policy.model.state_dict())
        return self.stock

    def online_loop(
        self, task: Task, prompts: Sequence[EncodedPrompt], training: Training, seed: int
    ) -> OnlineLoop[Transcript]:
        policy, backbone, algorithm = self.policy, self.policy.backbone, training.algorithm
        critic = SharedCritic(backbone.config.hidden_size, backbone.device) if algorithm.needs_critic else None
        trained = {"model": policy.weights, "critic": critic}
        groups = [
            ParameterGroup(name, each.trainable, training.learning_rate) for name, each in trained.items() if each
        ]
        agent = LanguageAgent(policy, critic, 1.0, Cluster())
        sampler = Sampler(policy, keeps_states=algorithm.needs_critic)
        sizes = training.prompts_per_step, training.samples_per_prompt
        source = PromptSource(agent, sampler, self.reference, task, prompts, *sizes, seed)
        updater = Updater(groups, schedule=linear_decay(training.steps))
        return OnlineLoop(agent, source, algorithm, updater, kl=KLControl(training.kl_coef), seed=seed)
