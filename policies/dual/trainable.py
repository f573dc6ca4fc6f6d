"""The agents' networks in torch, with the one critic that they share. agents.pyx computes the same scores."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import softsign

from duetto.policies.dual.critic import time_ratios
from duetto.policies.dual.network import HIDDEN_SCALE, NetworkSize, random_weights
from duetto.policies.training.task import Judgement

_LOWEST_SCORE = -600.0  # below a round's highest; its exponential must not vanish in double precision


def _sum_by(values: Tensor, owner: Tensor, count: int) -> Tensor:
    return values.new_zeros((count, *values.shape[1:])).index_add(0, owner, values)


def _attention_shares(scores: Tensor) -> Tensor:
    return torch.exp(8 * softsign(scores / 8))


def _summaries(states: Tensor, queries: Tensor, owner: Tensor, count: int) -> Tensor:
    """[count, queries, width]: for each round, each query's weighted mean of its states."""
    shares = _attention_shares(states @ queries.T)
    return _sum_by(shares[:, :, None] * states[:, None, :], owner, count) / _sum_by(shares, owner, count)[:, :, None]


class TorchAgents(nn.Module):
    """A sample holds some whole rounds. Each job in them has two steps: its place in the order, and its placement."""

    def __init__(self, size: NetworkSize) -> None:
        super().__init__()
        for name, array in random_weights(size.shapes(), int(torch.randint(2**31, ()))).items():
            self.register_parameter(name, nn.Parameter(torch.from_numpy(array)))

    def forward(self, inputs: dict[str, Tensor]) -> Judgement:
        weights, is_job = dict(self.named_parameters()), inputs["is_job"]
        position = inputs["position"][is_job].long()
        round_of_job = (position == 0).cumsum(0) - 1
        scores = self._job_scores(weights, inputs, round_of_job)
        order_log_prob = self._plackett_luce(scores, round_of_job, position)
        placement_log_prob, placement_entropy = self._placements(weights, inputs)
        value = time_ratios(weights, inputs["critic"][is_job])

        def as_steps(ordering: Tensor, placement: Tensor) -> Tensor:
            padding = torch.zeros(is_job.shape, device=is_job.device)
            return torch.stack([padding.masked_scatter(is_job, each) for each in (ordering, placement)], 2)

        # The order's entropy would cost a sum over all pairs of jobs, so the surprise of the sampled order stands in.
        entropy = as_steps(-order_log_prob.detach(), placement_entropy)
        return Judgement(as_steps(order_log_prob, placement_log_prob), entropy, as_steps(value, value))

    @staticmethod
    def _job_scores(weights: Mapping[str, Tensor], inputs: dict[str, Tensor], round_of_job: Tensor) -> Tensor:
        jobs = inputs["jobs"][inputs["is_job"]]
        states = torch.relu(torch.addmm(weights["job_in_bias"], jobs, weights["job_in"]))
        mixed = torch.addmm(weights["mixing_bias"], states, weights["mixing"])
        if "queries" in weights:
            round_of_group = torch.repeat_interleave(inputs["group_counts"][inputs["is_round"]].long())
            groups = torch.relu(inputs["groups"][inputs["is_group"]] @ weights["group_in"] + weights["group_in_bias"])
            queries, rounds = weights["queries"], int(round_of_job[-1]) + 1
            of_jobs = _summaries(states, queries[:-1], round_of_job, rounds)
            summaries = torch.cat([of_jobs, _summaries(groups, queries[-1:], round_of_group, rounds)], 1)
            keys, values = ((summaries @ weights[name]).index_select(0, round_of_job) for name in ("keys", "values"))
            shares = _attention_shares((keys * states[:, None, :]).sum(2))
            mixed = mixed + ((shares / shares.sum(1, keepdim=True))[:, :, None] * values).sum(1)
        scores = HIDDEN_SCALE * torch.relu(mixed) @ weights["ordering_out"] + jobs @ weights["ordering_skip"]
        return scores / inputs["temperature"][inputs["is_job"]]

    @staticmethod
    def _plackett_luce(scores: Tensor, round_of_job: Tensor, position: Tensor) -> Tensor:
        """The log-probability of each job being chosen from among itself and those behind it."""
        rounds, longest = int(round_of_job[-1]) + 1, int(position.max()) + 1
        highest = scores.new_zeros(rounds).scatter_reduce(0, round_of_job, scores.detach(), "amax", include_self=False)
        shifted = (scores - highest[round_of_job]).double().clamp_min(_LOWEST_SCORE)
        cell = round_of_job * longest + (longest - 1 - position)
        table = shifted.new_zeros(rounds * longest).scatter(0, cell, shifted.exp())
        return (shifted - table.view(rounds, longest).cumsum(1).view(-1).gather(0, cell).log()).float()

    @staticmethod
    def _placements(weights: Mapping[str, Tensor], inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For each job, the log-probability of its choice and the entropy of its choices; 0 if it had none to make."""
        options, is_job = inputs["options"][inputs["is_option"]], inputs["is_job"]
        counts, chosen = inputs["option_counts"][is_job].long(), inputs["chosen"][is_job].long()
        owner, jobs = torch.repeat_interleave(counts), len(counts)
        states = torch.relu(torch.addmm(weights["option_in_bias"], options, weights["option_in"]))
        scores = HIDDEN_SCALE * states @ weights["placement_out"] + options @ weights["placement_skip"]
        scores = scores / inputs["temperature"][is_job][owner]
        scores = (
            scores - scores.new_zeros(jobs).scatter_reduce(0, owner, scores.detach(), "amax", include_self=False)[owner]
        )
        log_probs = scores - _sum_by(scores.exp(), owner, jobs).index_select(0, owner).log()
        is_chosen = torch.arange(len(owner), device=owner.device) == (counts.cumsum(0) - counts + chosen)[owner]
        return _sum_by(log_probs * is_chosen, owner, jobs), _sum_by(-log_probs.exp() * log_probs, owner, jobs)
