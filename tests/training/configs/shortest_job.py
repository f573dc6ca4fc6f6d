"""A task that is learnt in seconds: pick the shortest of a few jobs."""

from pathlib import Path

import numpy as np
import ray
import torch
from torch import nn

from duetto.policies.training.task import Judgement, Rollout, TrainingTask

DECISIONS = 50


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(1, 1, bias=False)
        self.value = nn.Parameter(torch.zeros(()))
        nn.init.normal_(self.score.weight, std=0.01)

    def forward(self, inputs):
        logits = 10 * self.score(inputs["jobs"]["length"][..., None])[..., 0]
        choice = torch.distributions.Categorical(logits=logits.masked_fill(~inputs["jobs"]["present"], -1e9))
        return Judgement(choice.log_prob(inputs["action"]), choice.entropy(), self.value.expand(len(logits)))


class ShortestJob(TrainingTask):
    kind = "shortest"

    def __init__(self, topology=None, diary=None, fault=None, teacher="shortest"):
        self.diary, self.fault, self.teacher = diary, fault, teacher

    def network(self):
        return Network()

    def collect(self, weights, seed):
        if self.diary:
            with Path(self.diary).open("a") as diary:
                print(seed, ray.get_runtime_context().get_node_id() if ray.is_initialized() else "", file=diary)
        return self._play(weights, seed, taught=False)

    def demonstrate(self, weights, seed):
        return self._play(weights, seed, taught=True)

    def cost(self, weights, seed):
        return self._play(weights, seed, taught=False).metrics["regret"], DECISIONS

    def search_scales(self, weights, seed):
        return {"score.weight": np.ones((1, 1), np.float32)}

    def validation_cases(self):
        return 2

    def validate(self, weights, case):
        rollout = self._play(weights, case, taught=False)
        return {"score": 1 + rollout.metrics["regret"]}

    def describe(self):
        return {"network": {"width": 1}, "training_data": "random lengths"}

    def _play(self, weights, seed, taught):
        random = np.random.default_rng(seed)
        lengths = random.random((DECISIONS, 3 + seed % 2), np.float32)  # rollouts differ in shape
        logits = 10 * weights["score.weight"].item() * lengths
        log_probs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        action = (logits + random.gumbel(size=logits.shape)).argmax(1)
        if taught:
            action = lengths.argmin(1) if self.teacher == "shortest" else lengths.argmax(1)
        rows = np.arange(DECISIONS)
        reward = lengths.min(1) - lengths[rows, action]
        if self.fault == "reverse":  # learning makes the validation score worse
            reward = -reward
        return Rollout(
            inputs={"jobs": {"length": lengths, "present": np.ones(lengths.shape, bool)}, "action": action},
            log_prob=log_probs[rows, action],
            advantage=reward - weights["value"],
            value_target=reward * np.float32("nan" if self.fault == "garbage" else 1),
            weight=np.ones(DECISIONS, np.float32),
            decisions=DECISIONS,
            metrics={"regret": float(abs(reward).mean())},
        )
