"""`rlhf ppo`, `rlhf grpo` and `rlhf rloo`: a language model on the one online loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from rlhf import data
from rlhf.commands.cut_off import open_demonstrations
from rlhf.commands.examples import encode_prompts, hold_out, kept, train_and_held_out
from rlhf.commands.models import ancestry, describe, load_policy, load_reference, stage_policy, stage_records
from rlhf.commands.monitor import RLMonitor, validation_prompts
from rlhf.commands.optimizer import make_updater
from rlhf.commands.rewards import load_reward
from rlhf.commands.tasks import columns_read, load_task
from rlhf.config.schema import OnlineSettings
from rlhf.evaluation.reward_report import ONLY_CHANCE
from rlhf.generation import Sampler
from rlhf.models import Policy, Reference, RewardModel
from rlhf.models.critic import Critic, SeparateCritic, SharedCritic
from rlhf.models.loading import short_name
from rlhf.rewards.model import ModelReward
from rlhf.rewards.total import WeightedReward
from rlhf.runs.identity import read_data
from rlhf.runs.lineage import Lineage, lineages
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.runs.seen import hashes_seen
from rlhf.runs.trainer import Trainer
from rlhf.train.kl_control import KLControl
from rlhf.train.language import LanguageAgent, PromptSource
from rlhf.train.offline import SFTLoss
from rlhf.train.online import OnlineLoop
from rlhf.train.order import stream
from rlhf.train.update import ParameterGroup, Term

_SHARED_CRITIC_RATE = 1e-3


@dataclass(frozen=True)
class Training:
    """An RL run that is ready for its next step."""

    policy: Policy
    source: PromptSource
    loop: OnlineLoop[data.Transcript]
    monitor: RLMonitor
    trainer: Trainer
    before: Lineage  # of the starting model, with the demonstrations that are mixed in


def rl(run: Run[OnlineSettings]) -> Summary:
    return finish(run, prepare(run))


def prepare(run: Run[OnlineSettings]) -> Training:
    settings, algorithm = run.settings, run.settings.choices
    task, judge = load_task(run), load_reward(run, "judge")
    for name, lineage in lineages(settings.reward).items():
        if lineage.verdict == ONLY_CHANCE:
            run.say(f"the reward model {short_name(name)} was {ONLY_CHANCE}, so a higher reward proves nothing")

    policy = load_policy(run)
    prompts, held_out = train_and_held_out(run, partial(encode_prompts, run, policy, columns_read(run, task, judge)))
    demonstrations = _demonstrations(run, policy) if settings.sft_data else []
    reference = load_reference(run, policy)
    start = Reference.of_start(policy, settings.model, run.compute) if settings.reference else reference
    critic, critic_groups = _critic(run, policy, task.reward) if algorithm.needs_critic else (None, [])

    # The source samples and scores a step's episodes. The loop gives them advantages, and updates the agent.
    agent = LanguageAgent(policy, critic, settings.temperature, run.cluster)
    source = PromptSource(
        agent,
        Sampler(policy, keeps_states=isinstance(critic, SharedCritic)),
        reference,
        task,
        prompts,
        prompts_per_step=settings.prompts_per_step,
        samples_per_prompt=settings.samples_per_prompt,
        seed=settings.seed,
        no_stop_penalty=settings.no_stop_penalty,
        overlong_penalty=settings.overlong_penalty,
        mask_cut_off=settings.mask_cut_off,
    )
    loop = OnlineLoop(
        agent,
        source,
        algorithm,
        make_updater(run, policy, settings.steps, *critic_groups),
        kl=KLControl(settings.kl_coef, settings.kl_budget, settings.steps),
        seed=settings.seed,
        extra_terms=_sft_terms(run, policy, demonstrations) if demonstrations else None,
        pull=partial(start.pull, policy),
    )

    # The monitor validates now and then, and so chooses the weights to export. The trainer logs and saves.
    before = ancestry(run).child(hashes_seen(demonstrations))
    monitor = RLMonitor(run, source, loop, judge, validation_prompts(run, prompts, held_out, before))
    planned = stream(len(prompts), settings.seed, range(len(prompts)))[
        : settings.steps * settings.prompts_per_step * loop.most_draws
    ]
    trainer = Trainer(run, loop, settings.steps, monitor, before.child(hashes_seen(prompts[at] for at in planned)))
    return Training(policy, source, loop, monitor, trainer, before)


def finish(run: Run[OnlineSettings], training: Training) -> Summary:
    """Takes the remaining steps, and exports the chosen weights."""
    training.trainer.train()
    summary, validated_on = training.monitor.adopt_choice()
    lineage = training.before.child(hashes_seen([*training.source.drawn(0, training.loop.draws), *validated_on]))
    stage_policy(run, training.policy, lineage)
    stage_records(run, lineage, summary)
    return summary


def _critic(
    run: Run[OnlineSettings], policy: Policy, reward: WeightedReward | None
) -> tuple[Critic, list[ParameterGroup]]:
    settings = run.settings
    if settings.critic == "shared":
        shared = SharedCritic(policy.head.width, run.compute.device)
        return shared, [ParameterGroup("critic", shared.trainable, _SHARED_CRITIC_RATE)]
    # A critic reads the policy's ids. A reward model that cannot gives way to the policy's own start.
    suitable = [
        str(spec)
        for spec, part in zip(settings.reward, reward.rewards if reward else (), strict=False)
        if isinstance(part, ModelReward) and part.reward_model.can_read(policy)
    ]
    name = suitable[0] if suitable else settings.model
    model = RewardModel.load(name, run.compute, lora_rank=settings.lora_rank)
    describe(run, f"the critic starts from {name},", model)
    separate = SeparateCritic(model)
    return separate, [ParameterGroup("critic", separate.trainable, settings.learning_rate)]


def _demonstrations(run: Run[OnlineSettings], policy: Policy) -> list[data.Transcript]:
    rows, longest = (
        read_data(run.settings, "sft_data").as_demonstrations(),
        run.settings.longest(policy.backbone.context),
    )
    encoded = kept(run, rows, policy.renderer.encode_demonstrations(rows.demonstrations(), longest), "rows")
    return hold_out(run, open_demonstrations(encoded), rows)[0]


def _sft_terms(
    run: Run[OnlineSettings], policy: Policy, demonstrations: Sequence[data.Transcript]
) -> Callable[[int], Iterator[Term]]:
    """The loss on a step's share of the demonstrations."""
    settings, loss = run.settings, SFTLoss(policy, run.cluster)

    def terms(step: int) -> Iterator[Term]:
        span = range(step * settings.prompts_per_step, (step + 1) * settings.prompts_per_step)
        for term in loss.terms([demonstrations[at] for at in stream(len(demonstrations), settings.seed, span)]):
            yield Term(settings.sft_coef * term.loss, {"sft_loss": term.loss.detach()})

    return terms
