"""Trains sb3-contrib's MaskablePPO to schedule, and serves the result as a policy.

python maskable_ppo.py
duetto compare --workload mixed --topology cloud --policy maskable_ppo.Agent --policy fifo --policy planner
"""

import argparse

import gymnasium
import numpy as np
from sb3_contrib import MaskablePPO

from duetto.envs import DiscretePolicy

FILE = "agent.zip"


class Agent(DiscretePolicy):
    def __init__(self, file: str = FILE) -> None:
        super().__init__()
        self.model = MaskablePPO.load(file, device="cpu")

    def act(self, observation: np.ndarray, mask: np.ndarray) -> int:
        action, _ = self.model.predict(observation, action_masks=mask, deterministic=True)
        return int(action)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--topology", default="cloud")
    parser.add_argument("--seed", type=int, default=1000)
    options = parser.parse_args()
    env = gymnasium.make("duetto/DiscreteScheduling-v0", topology=options.topology, overrides=["workload.jobs=100"])
    model = MaskablePPO("MlpPolicy", env, n_steps=min(options.steps, 2048), seed=options.seed, device="cpu", verbose=1)
    model.learn(options.steps).save(FILE)


if __name__ == "__main__":
    main()
