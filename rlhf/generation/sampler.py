"""Samples completions from the model's own distribution: no top-k, no penalties, whatever its config says."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, replace
from functools import cached_property, partial

import torch

from rlhf.data.examples import Ids, Transcript
from rlhf.errors import UserError
from rlhf.generation.decoder import MOST_STATIC_ROWS, Capacity, Decoder, Kernels
from rlhf.generation.requests import CompletionOutput, Request, SamplingParams, Seed
from rlhf.generation.scheduler import Scheduler
from rlhf.generation.stock import StockEngine
from rlhf.generation.stop_strings import StopStrings
from rlhf.generation.turn_taking import NextTurn, Respond, TurnTaking
from rlhf.kernels.cuda_graphs import Graphs
from rlhf.models import Policy
from rlhf.models.memory import Budget
from rlhf.models.packing import packed_length
from rlhf.models.verification import Speedup, keep_passing, patch, reason, relative_error, short_window

_CHECKED_TOKENS = 5  # one from the prefill, two steps before a graph is captured, and two from the graph
_LOGPROB_SLACK = 5  # nats of a token's log-probability that go with a relative error of 1 in the states
_HEADROOM = 1.25  # a cache that is kept should also hold the next step's prompts


class Sampler:
    """Building one checks decoding against the policy's training path, and keeps the speed-ups that pass.

    `keeps_states` is for a critic that reads the policy's hidden states.
    """

    def __init__(self, policy: Policy, *, keeps_states: bool = False) -> None:
        self.policy, self._keeps_states, self._memory = policy, keeps_states, policy.compute.memory
        self.paged, self.padding, self.kernels = False, False, Kernels()
        self._idle: Decoder | None = None
        self._token_bytes = _stock_token_bytes(policy)
        self._memory.cache_owners.add(self)
        try:
            keep_passing(self._speedups(), self._excess, ExitStack(), policy.backbone.report)
        except NotImplementedError as error:
            raise UserError(f"{policy.model.name_or_path} cannot be sampled: {error}") from error

    @cached_property
    def budget(self) -> Budget:
        """The tokens of the KV cache. It is measured at the first use, when all of a run's models have loaded."""
        return self._memory.cache_budget(self._token_bytes)

    def sample(
        self,
        prompts: Sequence[Ids],
        seeds: Sequence[Seed],
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        greedy: bool = False,
        stop: Sequence[str] = (),
    ) -> list[CompletionOutput]:
        """One completion for each prompt and seed. Repeat a prompt to sample it several times at little cost.

        A completion depends on its prompt and seed alone, not on the batch or process that it ran in.
        It ends with a stop token, or with the token that completes one of the strings in `stop`.
        """
        requests = [Request(prompt, seed, max_new_tokens) for prompt, seed in zip(prompts, seeds, strict=True)]
        outputs: dict[int, CompletionOutput] = {}
        self.take_turns(requests, outputs.__setitem__, temperature=temperature, greedy=greedy, stop=stop)
        return [outputs[index] for index in range(len(requests))]

    def take_turns(
        self,
        requests: Sequence[Request],
        respond: Respond,
        *,
        most_added: int = 0,
        temperature: float = 1.0,
        greedy: bool = False,
        stop: Sequence[str] = (),
    ) -> None:
        """Samples each request, and then the further turns that `respond` asks for, each from its KV cache.

        `most_added` bounds the tokens that follow a sequence's first prompt. No turn has a higher limit than the first.
        """
        renderer, turns = self.policy.renderer, TurnTaking(requests, respond)
        stop_strings = StopStrings(tuple(stop), renderer.decode) if stop else None
        params = SamplingParams(temperature, renderer.stop_ids, self._keeps_states, greedy, stop_strings)

        def attempt() -> None:
            turns.settle()
            try:
                self._generate(turns, params, self.budget.tokens, most_added)
            except torch.OutOfMemoryError:  # halving a budget that was not used up would change nothing
                used = sum(len(each.prompt) + max(each.max_new_tokens, most_added) for each in requests)
                self.budget.tokens = min(self.budget.tokens, used)
                raise

        self.budget.retry(attempt)

    def free_idle_cache(self) -> bool:
        had, self._idle = self._idle is not None, None
        return had

    def _generate(self, turns: TurnTaking, params: SamplingParams, tokens: int, most_added: int = 0) -> None:
        if not turns.requests:
            return
        # Compiled kernels would be compiled again for the tensors of inference mode.
        gradless = torch.no_grad if self.policy.compute.on_gpu else torch.inference_mode
        with self.policy.backbone.decoding():
            if self.paged:
                decoder = self._decoder(list(turns.requests.values()), params, tokens, most_added)
                with gradless():
                    turns.run(Scheduler(decoder))
                self._token_bytes = decoder.cache.token_bytes + self.policy.head.width * 2 * self._keeps_states
                self._idle = decoder if self._memory.can_keep_cache(decoder.size) else None
            else:
                with gradless():
                    turns.run(StockEngine(self.policy, params, tokens, padding=self.padding))

    def _decoder(
        self, requests: Sequence[Request], params: SamplingParams, tokens: int, most_added: int = 0
    ) -> Decoder:
        """The one from the last call if it is large enough, since it holds the CUDA graphs."""
        new_tokens = max(request.max_new_tokens for request in requests)
        added = max(new_tokens, most_added)
        length = max(len(request.prompt) for request in requests) + added
        prompts = [request.prompt for request in requests]
        slots = max(length, min(tokens, packed_length(prompts) + len(requests) * added))
        rows = min(len(requests), slots // new_tokens, MOST_STATIC_ROWS if self.kernels.paged_attention else slots)
        needed, idle = Capacity(rows, slots, length, new_tokens), self._idle
        self._idle = None
        if idle and idle.params == params:
            if idle.capacity.covers(needed):
                return idle
            needed = Capacity(*map(max, astuple(needed), astuple(idle.capacity)))
        del idle
        if self.kernels.graphs:
            slots = max(needed.slots, min(tokens, int(_HEADROOM * needed.slots)))
            needed = replace(needed, slots=slots, length=2 * needed.length)
        return Decoder(self.policy, needed, params, self.kernels)

    def _speedups(self) -> dict[str, Speedup]:
        compute, backbone, kernels = self.policy.compute, self.policy.backbone, self.kernels

        def use_triton(undo: ExitStack) -> None:
            if self.paged:
                from rlhf.kernels.triton_attention import paged_attention

                patch(undo, self.kernels, "paged_attention", paged_attention)

        def use_graphs(undo: ExitStack) -> None:
            def on_failure(error: Exception) -> None:
                kernels.graphs = None  # through `self`, a cycle would keep a dropped sampler's cache
                backbone.report("The CUDA graph", reason(error))

            if self.kernels.paged_attention:
                patch(undo, self.kernels, "graphs", partial(Graphs, on_failure))

        speedups: dict[str, Speedup] = {}
        if backbone.shares_prefixes:
            speedups["The paged KV cache"] = lambda undo: patch(undo, self, "paged", True)
            speedups |= {"Triton attention": use_triton, "The CUDA graph": use_graphs} if compute.on_gpu else {}
        speedups["Left padding"] = lambda undo: patch(undo, self, "padding", True)
        return speedups if compute.speedups else {}

    @torch.no_grad()
    def _excess(self) -> float:
        """How far decoding is from the training path, as a multiple of what rounding explains."""
        backbone = self.policy.backbone
        new_tokens = min(_CHECKED_TOKENS, backbone.context // 2)
        prompts = [ids[: max(1, len(ids) - new_tokens)] for ids in backbone.probe.sequences]
        requests = [Request(prompt, seed, new_tokens) for seed, prompt in enumerate([*prompts, prompts[0]])]
        transcripts: list[Transcript] = []
        outputs: list[CompletionOutput] = []

        def respond(index: int, output: CompletionOutput) -> NextTurn | None:
            transcripts.append(Transcript.of(requests[index].prompt, output.ids))
            outputs.append(output)
            if requests[index].max_new_tokens == 1 or len(transcripts[-1].ids) + 2 > backbone.context:
                return None
            requests[index] = Request(transcripts[-1].ids + prompts[0][:1], index, 1)  # a second turn, from the cache
            return lambda: requests[index]

        with short_window(backbone.config):
            try:
                params = SamplingParams(1.0, frozenset(), keeps_states=True)
                self._generate(TurnTaking(requests, respond), params, 2**10, new_tokens + 2)
            finally:
                self.free_idle_cache()
            logprobs, _, states = self.policy.read(transcripts)
        gap = float(
            (torch.cat([each.logprobs for each in outputs]) - logprobs.cpu()).abs().mean().nan_to_num(torch.inf)
        )
        error = relative_error(torch.cat([each.states for each in outputs]), states.float())
        return max(error, gap / _LOGPROB_SLACK) / backbone.tolerance


def _stock_token_bytes(policy: Policy) -> int:
    """An estimate for a cache that `generate` holds, with the prefill that runs all its tokens at once."""
    config, width = policy.backbone.config, policy.head.width
    layers = getattr(config, "num_hidden_layers", 1)
    return policy.head.dtype.itemsize * width * (2 * layers + 32)
