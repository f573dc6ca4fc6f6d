import numpy as np
import pytest
import torch

from benchmarks.colocation_board import unseen_mixes
from duetto.platform.chains.layers import descriptors
from duetto.platform.chains.rates import MAX_LOAD
from duetto.policies.colocation import estimator, estimator_training
from duetto.policies.colocation.baselines import greedy_split
from duetto.policies.colocation.estimator import CorrectedModel, Estimator
from duetto.policies.colocation.measurements import MeasuredLoads, append_measurement, read_measurements
from duetto.policies.colocation.mutations import Mutator
from duetto.policies.colocation.planner import plan_mix
from duetto.policies.colocation.scoring import Budget


def test_the_tables_and_the_cost_model_agree_with_the_published_figures(board):
    alexnet = board.networks["alexnet"]
    assert [len(network.kernels) for network in board.networks.values()] == [8, 11, 14, 18, 10]
    assert sum(block.seconds["gpu"] for block in alexnet.kernels) == pytest.approx(0.1131 + 0.0124, abs=2e-4)
    assert alexnet.kernels[0].transfers["gpu"]["big"] == pytest.approx(0.0011103)
    resnet = [layer for block in board.networks["resnet50"].kernels for layer in block.layers]
    assert sum(layer.flops for layer in resnet) / 2 == pytest.approx(4.1e9, rel=0.02)
    assert len(board.evaluations) == 2770
    assert -0.1 < (board.evaluations["predicted"] / board.evaluations["measured"] - 1).mean() < -0.06


def test_on_the_simulated_board_the_estimator_beats_the_analytic_model_and_the_search_the_simple_splits(board):
    shipped, picked = Estimator.read(), []
    for mix in unseen_mixes(board, 3):
        plan = plan_mix(mix, board.pool, shipped, budget=Budget(evaluations=4000))
        model = plan.objective.model
        solution = board.paced(model, np.array([plan.mapping, greedy_split(model), model.on_gpu()]))
        assert plan.corrected
        assert solution.floor_load[0] <= MAX_LOAD
        assert solution.value[0] > solution.value[1:].max()
        picked.append(MeasuredLoads(model, plan.mapping[None], board.loads(model, plan.mapping[None])))
    assert estimator_training.load_error(shipped, picked) < min(0.1, estimator_training.load_error(None, picked))


def test_the_estimator_never_calls_floors_safe_that_the_analytic_model_breaks(builtin_mix):
    model = builtin_mix
    mappings = Mutator(model, 0).random_mappings(2000)
    analytic, corrected = (
        (each.loads(mappings) @ model.targets.floors).max(axis=1)
        for each in (model, CorrectedModel(model, Estimator.read()))
    )
    assert ((analytic > MAX_LOAD) & (analytic < 1.05)).sum() > 10
    assert (corrected[analytic > MAX_LOAD] > MAX_LOAD).all()


def test_the_codes_keep_most_of_what_tells_layers_apart(builtin_mix):
    weights = Estimator.read().file.weights
    numbers = descriptors([layer for block in builtin_mix.blocks for layer in block.layers])
    codes = estimator.nearest_codes(weights, estimator.perceptron(weights, "encoder", numbers))
    assert codes.shape[1] == 16
    assert ((estimator.perceptron(weights, "decoder", codes) - numbers) ** 2).mean() < 0.1 * numbers.var(axis=0).mean()


def test_numpy_serves_what_torch_trains(builtin_mix):
    shipped, model = Estimator.read(), builtin_mix
    _, tokens = CorrectedModel(model, shipped).tokens(Mutator(model, 0).random_mappings(4))
    weights = {name: torch.tensor(array) for name, array in shipped.file.weights.items()}
    in_torch = estimator.log_factors(weights, torch.from_numpy(tokens), torch)
    np.testing.assert_allclose(estimator.log_factors(shipped.file.weights, tokens), in_torch, atol=1e-5)


def test_kept_measurements_teach_the_estimator_another_board(builtin_mix, tmp_path):
    model = builtin_mix
    for mapping in Mutator(model, 0).random_mappings(6):
        append_measurement(tmp_path / "kept.jsonl", model, mapping, 1.6 * model.loads(mapping[None])[0])
    with (tmp_path / "kept.jsonl").open("a") as file:
        file.write('{"version": 1, "mix"')
    observed = list(read_measurements(tmp_path / "kept.jsonl"))
    better, errors = estimator_training.fit_and_validate(Estimator.read(), observed, 60, "six mappings")
    assert errors["analytic"] == pytest.approx(1 - 1 / 1.6)
    assert errors["after"] < errors["before"] / 3
    assert better.file.description.parent.training_data["board"].startswith("simulated")
