"""`rlhf ppo`, `rlhf grpo` and `rlhf rloo`: a language model on the one online loop."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from rlhf import data
from rlhf.config.schema import OnlineSettings
from rlhf.generation import Sampler
from rlhf.models import Reference, RewardModel
from rlhf.models.critic import Critic, SeparateCritic, SharedCritic
from rlhf.rewards.model import ModelReward
from rlhf.rewards.total import WeightedReward
from rlhf.stages import checking
from rlhf.stages.examiner import Examiner
from rlhf.stages.selection import Checked, Selection
from rlhf.stages.training import TrainingStage
from rlhf.train.kl_control import KLControl
from rlhf.train.language import LanguageAgent, PromptSource
from rlhf.train.offline import Imitation
from rlhf.train.online import OnlineLoop
from rlhf.train.order import stream
from rlhf.train.update import ParameterGroup, Term

_SHARED_CRITIC_RATE = 1e-3


class Online(TrainingStage[OnlineSettings]):
    COMMAND = "rl"

    def build(self) -> OnlineLoop[data.Transcript]:
        settings, self.steps = self.settings, self.settings.steps
        reward, judge = self.load_reward(settings), self.load_judge(settings)
        self.policy = policy = self.load_policy()
        prompts, held_out = self.split(self.prompts(policy, settings.max_new_tokens))
        reference = self.load_reference(policy)
        critic, critic_groups = self._critic(reward) if settings.choices.needs_critic else (None, [])

        self.sampler = Sampler(policy, keeps_states=isinstance(critic, SharedCritic))
        agent = LanguageAgent(policy, critic, settings.temperature, self.cluster)
        self.source = PromptSource(
            agent,
            self.sampler,
            reference,
            reward,
            prompts,
            prompts_per_step=settings.prompts_per_step,
            samples_per_prompt=settings.samples_per_prompt,
            horizon=settings.max_new_tokens,
            seed=settings.seed,
            no_stop_penalty=settings.no_stop_penalty,
            overlong_penalty=settings.overlong_penalty,
        )
        self.checker = self._checker(prompts, held_out, reference, reward, judge)
        self.selection = self.checker.selection
        self.online = OnlineLoop(
            agent,
            self.source,
            settings.choices,
            self.updater(policy.weights.trainable, *critic_groups),
            kl=KLControl(settings.kl_coef, settings.kl_budget, self.steps),
            seed=settings.seed,
            extra_terms=self._imitation(settings.sft_data) if settings.sft_data else lambda step: (),
        )
        return self.online

    def _checker(
        self,
        trained_on: list[data.EncodedPrompt],
        held_out: list[data.EncodedPrompt],
        reference: Reference,
        reward: WeightedReward,
        judge: WeightedReward | None,
    ) -> checking.Checker:
        settings, policy = self.settings, self.policy
        # Half of the held-out prompts choose the weights, and the other half stay untouched for the report.
        prompts = data.split(held_out, settings.held_out / 2)[0]
        if not prompts and (judge or settings.kl_budget):
            self.terminal.say("rl: too few prompts are held out, so checks use some that are trained on")
            prompts = trained_on
        prompts = prompts[: checking.MOST_PROMPTS]
        examiner = Examiner(reference, reward, judge, settings, checking.replies_for_each(len(prompts)), self.cluster)
        selection = Selection(policy.weights.trainable, partial(reference.pull, policy), settings.kl_budget)
        return checking.Checker(self.sampler, prompts, examiner, selection, self.source.penalty, settings.seed)

    def _critic(self, reward: WeightedReward) -> tuple[Critic, list[ParameterGroup]]:
        settings, policy = self.settings, self.policy
        if settings.critic == "shared":
            shared = SharedCritic(policy.head.width, self.compute.device)
            return shared, [ParameterGroup("critic", shared.trainable, _SHARED_CRITIC_RATE)]
        # A critic reads the policy's ids. A reward model that cannot gives way to the policy's own start.
        suitable = [
            str(spec)
            for spec, part in zip(settings.reward, reward.rewards, strict=True)
            if isinstance(part, ModelReward) and part.scorer.can_read(policy)
        ]
        name = suitable[0] if suitable else settings.model
        scorer = RewardModel.load(name, self.compute, lora_rank=settings.lora_rank)
        self.describe(f"the critic starts from {name},", scorer)
        separate = SeparateCritic(scorer)
        return separate, [ParameterGroup("critic", separate.trainable, settings.learning_rate)]

    def _imitation(self, source: str) -> Callable[[int], Iterator[Term]]:
        settings, policy, rows = self.settings, self.policy, data.load(source)
        encoded = policy.codec.encode_demonstrations(
            rows.demonstrations(), self.settings.longest(policy.backbone.context)
        )
        self.demonstrations = items = self.split(self.kept(encoded, "rows", rows), source)[0]

        def terms(step: int) -> Iterator[Term]:
            span = range(step * settings.prompts_per_step, (step + 1) * settings.prompts_per_step)
            batch = [items[index] for index in stream(len(items), settings.seed, span)]
            for term in Imitation(policy, self.cluster).terms(batch):
                yield Term(settings.sft_coef * term.loss, {"sft_loss": term.loss.detach()})

        return terms

    def samples(self) -> list[dict[str, Any]]:
        step, shown = self.online.steps_done, [(each.completion, each.score) for each in self.source.latest[0][:4]]
        return [{"step": step, "prompt": c.prompt.content, "completion": c.reply, "reward": s.total} for c, s in shown]

    def check(self, step: int) -> dict[str, float]:
        settings = self.settings
        last = step == self.steps
        closing = last and (self.selection.checks or settings.judge or settings.kl_budget)
        due = self.checker.prompts and (closing or step % settings.eval_every == 0)
        return self.checker(step, last=last) if due else {}

    def extra_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        weights = {f"chosen/model.{name}": weight for name, weight in self.selection.weights.items()}
        return weights, {"checks": [asdict(check) for check in self.selection.checks]}

    def restore_extra(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.selection.checks = [Checked(**check) for check in state["checks"]]
        self.selection.weights = {key.removeprefix("chosen/model."): each.clone() for key, each in tensors.items()}

    def export(self) -> dict[str, Any]:
        results: dict[str, Any] = {"steps": self.steps, "exported_step": self.steps}
        seen: list[object] = [*self.source.drawn(0, self.online.draws), *getattr(self, "demonstrations", ())]
        if self.selection.checks:
            self.selection.adopt()
            chosen, scorer = self.selection.chosen, "judge" if self.settings.judge else "reward"
            results |= {"exported_step": chosen.step, f"held_out_{scorer}": chosen.score, "held_out_kl": chosen.kl}
            over = f", with its change scaled by {chosen.shrink:.2f} for the budget" if chosen.shrink != 1 else ""
            over += ", which is over the budget" if chosen.kl > (self.settings.kl_budget or math.inf) else ""
            self.terminal.say(
                f"rl: exporting step {chosen.step}: held-out {scorer} {chosen.score:.3f} at {chosen.kl:.2f} nats{over}"
            )
            seen += self.checker.prompts
        self.export_policy(self.policy, seen, results)
        return results
