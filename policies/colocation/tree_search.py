"""Monte Carlo tree search for the best mapping.

Each level of the tree fixes one block's unit, starting with the blocks that use the board most. A rollout completes the
mapping at random, from a starting mapping and the parent's best, and then climbs without moving the fixed blocks.
"""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.rates import Floats, best_rates
from duetto.policies.colocation.mutations import Mutator
from duetto.policies.colocation.rollout_starts import RolloutStarts
from duetto.policies.colocation.scoring import Evaluator

BATCH = 192
_BEAM = 8
_EXHAUSTIVE = 8200  # If there are no more mappings than this, all are tried.
_EXPLORATION = 0.02  # The exploration bonus is scaled to this fraction of the best score.
_MIN_IMPROVEMENT = 0.003  # A step of a climb fails if it gains less than this fraction.
_REFINEMENT_SHARE = 0.3  # This last part of the budget goes to climbing from crossovers of the best rollouts.
# Only the busiest unit limits a score, so most changes leave it equal. A climb therefore values unused capacity too.
_SLACK_WEIGHT = 0.6


@dataclass
class _TreeNode:
    mapping: Mappings  # This is the best mapping known below the node.
    score: float
    visits: int = 1
    children: dict[int, "_TreeNode"] = field(default_factory=dict)


class TreeSearch:
    def __init__(self, model: AnalyticModel, evaluator: Evaluator, seed: int = 0) -> None:
        self._model, self._evaluator, self._mutator = model, evaluator, Mutator(model, seed)
        self._choices = [np.flatnonzero(np.isfinite(seconds)).tolist() for seconds in model.seconds]
        self._rollouts: dict[float, Mappings] = {}  # Each is kept under its score.

    def run(self, starts: Mappings) -> None:
        """Search until the evaluator's budget is spent, and leave the results in it. `starts` are always scored."""
        evaluator = self._evaluator
        evaluator(starts)
        if evaluator.spent >= 1:
            return
        if math.prod(map(len, self._choices)) <= _EXHAUSTIVE:
            every = np.array(list(itertools.product(*self._choices)))
            for first in range(0, len(every), BATCH):
                if evaluator.spent < 1:
                    evaluator(every[first : first + BATCH])
            return
        self._starts = RolloutStarts(self._model, self._mutator)
        root = _TreeNode(*self._hill_climb(np.concatenate([starts, self._starts.by_dominant_network(BATCH)]), {}))
        weight = self._mutation_weights(root.mapping) * self._model.seconds.min(axis=1)
        order = [block for block in np.argsort(-weight).tolist() if len(self._choices[block]) > 1]
        while evaluator.spent < 1 - _REFINEMENT_SHARE:
            self._iterate(root, order)
        while evaluator.spent < 1:
            self._hill_climb(self._crossovers(), {}, patience=5)

    def _iterate(self, root: _TreeNode, order: list[int]) -> None:
        path, fixed = [root], {}
        for block in order:
            node = path[-1]
            if untried := [unit for unit in self._choices[block] if unit not in node.children]:
                fixed[block] = unit = untried[self._mutator.rng.integers(len(untried))]
                if unit == node.mapping[block]:  # The parent's best mapping serves as this child's rollout.
                    node.children[unit] = _TreeNode(node.mapping, node.score)
                    path.append(node.children[unit])
                    continue
                node.children[unit] = _TreeNode(node.mapping, -math.inf, visits=0)
                path.append(node.children[unit])
                break
            bonus = _EXPLORATION * abs(root.score) * math.sqrt(math.log(node.visits + 1))
            bounds = {unit: child.score + bonus / math.sqrt(child.visits) for unit, child in node.children.items()}
            fixed[block] = max(bounds, key=bounds.__getitem__)
            path.append(node.children[fixed[block]])
        mapping, score = self._hill_climb(self._completions(path[-1].mapping), fixed)
        for node in path:
            node.visits += 1
            if score > node.score:
                node.mapping, node.score = mapping, score

    def _completions(self, known: Mappings) -> Mappings:
        mutator, model = self._mutator, self._model
        ways = (self._starts.by_price, self._starts.by_dominant_network, mutator.random_mappings)
        drawn = ways[mutator.rng.integers(3)](BATCH)
        kept = mutator.rng.random((BATCH, len(model.networks))) < mutator.rng.uniform(0, 0.5)
        return np.where(kept[:, model.owner], known, drawn)

    def _crossovers(self) -> Mappings:
        """Draw mappings that take each network, or a range of blocks, from one of two of the best rollouts."""
        rng, model = self._mutator.rng, self._model
        best = np.array([self._rollouts[score] for score in sorted(self._rollouts)[-_BEAM:]])
        low, high = np.sort(rng.integers(len(model.blocks) + 1, size=(2, BATCH, 1)), axis=0)
        places = np.arange(len(model.blocks))
        chosen = (rng.random((BATCH, len(model.networks))) < 0.5)[:, model.owner]
        chosen[::2] = ((places >= low) & (places < high))[::2]
        return np.concatenate([best, np.where(chosen, *best[rng.integers(len(best), size=(2, BATCH))])])

    def _hill_climb(self, mappings: Mappings, fixed: dict[int, int], patience: int = 2) -> tuple[Mappings, float]:
        """Mutate the best few until `patience` steps have failed, and return the best mapping and its score."""
        beam, scores, spare = mappings[:0], np.empty(0), np.empty(0)
        best, best_score, failures, block_weights = mappings[0], -math.inf, 0, None
        while True:
            mappings[:, list(fixed)] = list(fixed.values())
            new_scores, slack = self._evaluator(mappings)
            if new_scores.max() > best_score:
                best, best_score = mappings[new_scores.argmax()], float(new_scores.max())
            known = len(beam)
            beam, scores = np.concatenate([beam, mappings]), np.concatenate([scores, new_scores])
            spare = np.concatenate([spare, np.abs(new_scores) * (slack @ self._starts.prices)])
            merits = scores + _SLACK_WEIGHT * 0.4**failures * spare
            before = merits[:known].max(initial=-math.inf)
            failures += bool(merits.max() - before < _MIN_IMPROVEMENT * abs(merits.max()))
            if failures == patience or self._evaluator.spent >= 1:
                self._rollouts[best_score] = best
                return best, best_score
            kept = np.unique(-(scores + _SLACK_WEIGHT * 0.4**failures * spare), return_index=True)[1][:_BEAM]
            beam, scores, spare = beam[kept], scores[kept], spare[kept]
            block_weights = self._mutation_weights(beam[0]) if block_weights is None else block_weights
            parents = beam[(self._mutator.rng.random(BATCH) ** 2 * len(beam)).astype(np.intp)]
            mappings = self._mutator.mutate(parents, block_weights)

    def _mutation_weights(self, mapping: Mappings) -> Floats:
        """More mutations go to the networks that use more of the board."""
        model = self._model
        loads = model.loads(mapping[None])
        usage = loads[0].sum(axis=0) * best_rates(loads, model.targets).rates[0]
        shares = ((usage + 0.3) / np.diff(model.starts))[model.owner]
        return np.asarray(shares / shares.sum())
