"""`rlhf ppo`, `rlhf grpo` and `rlhf rloo`: a language model on the one online loop."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from rlhf import data
from rlhf.commands import checking
from rlhf.commands.cut_replies import open_demonstrations
from rlhf.commands.examiner import Examiner
from rlhf.commands.identity import CODE
from rlhf.commands.seen import unseen
from rlhf.commands.selection import Checked, Choice, Selection
from rlhf.commands.stage import lineages
from rlhf.commands.training import TrainingStage
from rlhf.config.schema import OnlineSettings
from rlhf.errors import UserError
from rlhf.evaluation.reward_report import ONLY_CHANCE
from rlhf.generation import Sampler
from rlhf.models import RewardModel
from rlhf.models.critic import Critic, SeparateCritic, SharedCritic
from rlhf.models.loading import short_name
from rlhf.rewards.model import ModelReward
from rlhf.rewards.total import WeightedReward
from rlhf.rollout import Task
from rlhf.runtime.migrations import chosen_check
from rlhf.train.kl_control import KLControl
from rlhf.train.language import LanguageAgent, PromptSource
from rlhf.train.offline import SFTLoss
from rlhf.train.online import OnlineLoop
from rlhf.train.order import stream
from rlhf.train.update import ParameterGroup, Term

_SHARED_CRITIC_RATE = 1e-3
_STEPS_TO_VARY, _REPLIES_TO_VARY = 10, 256  # a reward that has not varied after both counts as constant
_STEPS_OF_A_TRIAL = (
    4  # a run this short is a test of the setup, and too little to tell a constant reward from a rare one
)
_FEW_STOPPED = 0.1


class Online(TrainingStage[OnlineSettings]):
    COMMAND = "rl"

    def build(self) -> OnlineLoop[data.Transcript]:
        settings, self.steps = self.settings, self.settings.steps
        reward, judge = self.load_reward(), self.load_judge()
        for name, lineage in lineages(settings.reward).items():
            if lineage.verdict == ONLY_CHANCE:
                self.say(f"the reward model {short_name(name)} was {ONLY_CHANCE}, so a higher reward proves nothing")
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
            Task(reward, settings.max_new_tokens, settings.temperature),
            prompts,
            prompts_per_step=settings.prompts_per_step,
            samples_per_prompt=settings.samples_per_prompt,
            seed=settings.seed,
            no_stop_penalty=settings.no_stop_penalty,
            overlong_penalty=settings.overlong_penalty,
        )
        self.demonstrations = self._demonstrations(settings.sft_data) if settings.sft_data else []
        checked = self._validation_prompts(prompts, held_out)
        examiner = Examiner(reference, reward, judge, settings, checking.replies_for_each(len(checked)), self.cluster)
        self.checker = checking.Checker(self.sampler, checked, examiner, self.source.penalty, settings.seed)
        pull = partial(reference.pull, policy)
        self.selection = Selection(policy.weights.trainable, pull, self.checker, settings.kl_budget)
        self.online = OnlineLoop(
            agent,
            self.source,
            settings.choices,
            self.updater(policy.weights.trainable, *critic_groups),
            kl=KLControl(settings.kl_coef, settings.kl_budget, self.steps),
            seed=settings.seed,
            extra_terms=self._imitation,
            pull=pull,
        )
        self._code = [self.identity.get(key) for key in CODE]
        self._code_changed_after: list[int] = []
        self._said_cut, self._reward_names = False, reward.names
        return self.online

    def _validation_prompts(
        self, trained_on: list[data.EncodedPrompt], held_out: list[data.EncodedPrompt]
    ) -> list[data.EncodedPrompt]:
        """Half of the held-out prompts choose the weights, and the other half stay untouched for the report."""
        settings, kind = self.settings, "that training did not see"
        prompts = data.split(held_out, settings.held_out / 2)[0]
        prompts = prompts and unseen(prompts, self.lineage([*trained_on, *self.demonstrations]).seen)
        if not prompts and (settings.judge or settings.kl_budget):
            prompts, kind = trained_on, "that are also trained on, as too few others were left"
        elif unrecorded := self.ancestry.unrecorded:
            kind = f"that this run did not train on, though {', '.join(unrecorded)} may have"
        if prompts := prompts[: checking.MOST_PROMPTS]:
            self.notes["validation"] = note = f"{len(prompts)} prompts {kind}"
            self.say(f"checks use {note}")
        return prompts

    def _critic(self, reward: WeightedReward) -> tuple[Critic, list[ParameterGroup]]:
        settings, policy = self.settings, self.policy
        if settings.critic == "shared":
            shared = SharedCritic(policy.head.width, self.compute.device)
            return shared, [ParameterGroup("critic", shared.trainable, _SHARED_CRITIC_RATE)]
        # A critic reads the policy's ids. A reward model that cannot gives way to the policy's own start.
        suitable = [
            str(spec)
            for spec, part in zip(settings.reward, reward.rewards, strict=True)
            if isinstance(part, ModelReward) and part.reward_model.can_read(policy)
        ]
        name = suitable[0] if suitable else settings.model
        reward_model = RewardModel.load(name, self.compute, lora_rank=settings.lora_rank)
        self.describe(f"the critic starts from {name},", reward_model)
        separate = SeparateCritic(reward_model)
        return separate, [ParameterGroup("critic", separate.trainable, settings.learning_rate)]

    def _demonstrations(self, source: str) -> list[data.Transcript]:
        policy, rows = self.policy, data.load(source).as_demonstrations()
        encoded = policy.renderer.encode_demonstrations(
            rows.demonstrations(), self.settings.longest(policy.backbone.context)
        )
        return self.split(open_demonstrations(self.kept(encoded, "rows", rows)), source)[0]

    def _imitation(self, step: int) -> Iterator[Term]:
        settings = self.settings
        if items := self.demonstrations:
            span = range(step * settings.prompts_per_step, (step + 1) * settings.prompts_per_step)
            batch = [items[index] for index in stream(len(items), settings.seed, span)]
            for term in SFTLoss(self.policy, self.cluster).terms(batch):
                yield Term(settings.sft_coef * term.loss, {"sft_loss": term.loss.detach()})

    def samples(self) -> list[dict[str, Any]]:
        step, shown = self.online.steps_done, [(each.completion, each.score) for each in self.source.latest[0][:4]]
        return [{"step": step, "prompt": c.prompt.content, "completion": c.reply, "reward": s.total} for c, s in shown]

    def check(self, step: int) -> dict[str, float]:
        settings, prompts = self.settings, self.checker.prompts
        self._diagnose(step)
        worth_it = len(prompts) >= checking.FEWEST_PROMPTS or settings.judge or settings.kl_budget
        closing = step == self.steps and (worth_it or step > settings.eval_every)
        if not (prompts and (closing or step % settings.eval_every == 0)):
            return {}
        return _figures(self.selection.check(step), "eval", judged=bool(settings.judge))

    def _diagnose(self, step: int) -> None:
        """Stops a run whose reward gives no signal, and names what else keeps one from learning."""
        settings, constant = self.settings, self.source.constant
        played = [each for group in self.source.latest for each in group]  # none, if this step was made earlier
        stopped = sum(each.stopped for each in played)
        if played and stopped <= _FEW_STOPPED * len(played) and not self._said_cut:
            self._said_cut = True
            self.say(
                f"{len(played) - stopped} of {len(played)} replies in step {step} were cut at max_new_tokens "
                f"({settings.max_new_tokens}), so the reward sees unfinished text"
            )
        replies = settings.prompts_per_step * settings.samples_per_prompt
        if replies < 2 or step != min(self.steps, max(_STEPS_TO_VARY, -(-_REPLIES_TO_VARY // replies))):
            return
        rivals = "to a prompt" if settings.samples_per_prompt > 1 else "of a step"
        if "reward" in constant and step > _STEPS_OF_A_TRIAL:
            assert self.atomic
            self.atomic.is_whole = False  # these steps are not worth saving, and would tie the folder to this job
            raise UserError(
                f"the reward {' + '.join(self._reward_names)} gave all replies {rivals} the same score, in "
                f"each of {step} steps, so there is nothing to learn from. See {self.out / 'samples.jsonl'}. If good "
                "replies are rare, raise prompts_per_step, samples_per_prompt or max_new_tokens"
                + (", and choose another --out." if self._saved_step else ".")
            )
        for name in sorted(constant):
            self.say(f"{name} has given all replies {rivals} the same score, so it teaches nothing")

    def extra_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        choice = self.selection.choice
        return {f"chosen/model.{name}": weight for name, weight in choice.weights.items()}, {
            "chosen": asdict(choice.chosen),
            "checks": [*map(asdict, choice.checks)],
            "code": self._code,
            "code_changed_after": self._code_changed_after,
            "constant": sorted(self.source.constant),
        }

    def restore_extra(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any], step: int) -> None:
        """Scores are compared only with others from the same code. Those of format 1 may be the judge's."""
        weights = {key.removeprefix("chosen/model."): each.clone() for key, each in tensors.items()}
        self.source.constant = set(state.get("constant", ()))
        self._code_changed_after = state.get("code_changed_after", [])
        if state.get("code") == self._code:
            checks = tuple(Checked(**check) for check in state["checks"])
            self.selection.choice = Choice(Checked(**state["chosen"]), weights, checks)
            return
        if "code" in state:
            self._code_changed_after.append(step)
            self.say("the code of the reward or judge has changed, so its earlier scores choose no weights")
        if chosen := state.get("chosen") or chosen_check(state["checks"], self.settings.kl_budget):
            self.selection.choice = Choice(Checked(int(chosen["step"]), chosen["shrink"]), weights)

    def export(self) -> dict[str, Any]:
        selection, why = self.selection, "the last step; too few prompts were held out to compare it with the start"
        if self.checker.prompts and not any(check.step == self.steps for check in selection.choice.checks):
            self.check(self.steps)  # the last step was made earlier, as one of a longer run or with other code
        results: dict[str, Any] = {"steps": self.steps, "exported_step": self.steps, "exported_because": why}
        seen: list[object] = [*self.source.drawn(0, self.online.draws), *self.demonstrations]
        if selection.choice.checks:
            selection.adopt()
            chosen = selection.choice.chosen
            results |= {"exported_step": chosen.step, "exported_because": selection.reason(self.steps)}
            results |= {"change_scaled_by": chosen.shrink} if 0 < chosen.shrink < 1 else {}
            results |= _figures(chosen, "validation", judged=bool(self.settings.judge))
            seen += self.checker.prompts
        if "reward" in self.source.constant:
            results["exported_because"] = (
                f"the reward never varied, so it taught nothing; {results['exported_because']}"
            )
        remarks = {"never_varied": sorted(self.source.constant), "code_changed_after_steps": self._code_changed_after}
        results |= {name: value for name, value in remarks.items() if value}
        self.stage_policy(self.policy, lineage := self.lineage(seen))
        self.stage_records(lineage, results)
        return results


def _figures(check: Checked, prefix: str, *, judged: bool) -> dict[str, float]:
    return {f"{prefix}_{name}": getattr(check, name) for name in ("reward", "kl", "judge")[: 2 + judged]}
