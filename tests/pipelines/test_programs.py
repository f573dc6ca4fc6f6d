"""The built-in chains against plain dense formulas, and profiling on this machine's cores."""

import itertools
import os
import time

import numpy as np
import pytest
import torch
from scipy import sparse

from duetto import InputError, pipeline
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.profiling import MedianTimer, time_program
from duetto.policies.pipelines import builtin


@pytest.mark.parametrize("normalised", [True, False])
def test_aggregation_is_the_product_with_the_adjacency_matrix(normalised):
    adjacency = sparse.random_array((30, 30), density=0.1, rng=0, format="csr")
    adjacency.data[:] = 1
    item = builtin.graph_item(adjacency, 8, normalised=normalised)
    dense = adjacency.toarray() + np.eye(30)
    scale = dense.sum(axis=1) ** (-0.5 if normalised else 0)
    expected = scale[:, None] * dense * scale @ item.values.numpy()
    np.testing.assert_allclose(builtin.gcn.steps[0].function(item).values, expected, atol=1e-5)


@pytest.mark.parametrize(("length", "window"), [(50, 7), (48, 16), (5, 64)])
def test_window_attention_equals_full_attention_under_a_band_mask(length, window):
    project, attend = (step.function for step in builtin.transformer.steps[:2])
    tokens = project(builtin.transformer.make(None, {"sequence": length, "window": window, "width": 64}))
    queries, keys, values = tokens.projected.view(length, 3, 2, 32).permute(1, 2, 0, 3)
    far = (torch.arange(length)[:, None] - torch.arange(length)).abs() > window
    mixed = (queries @ keys.mT / 32**0.5).masked_fill(far, -torch.inf).softmax(-1) @ values
    torch.testing.assert_close(attend(tokens).values, tokens.values + mixed.transpose(0, 1).flatten(1))


def test_a_users_modules_are_profiled_and_planned_on_plain_cores():
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Linear(64, 4))
    program = pipeline.Program(model, features=lambda batch: {"rows": len(batch)})
    imported = [pipeline.Sample("Linear-2", "u280", {"rows": 100}, 0.5, 1600)]
    items = [torch.ones(rows, 16) for rows in (100, 400, 1600, 3200)]
    chain, accuracy = pipeline.profile(program, items, imported=imported, repeats=1)
    first, second = chain.at({"rows": 1000})
    assert first.output_bytes == pytest.approx(1000 * 64 * 4, rel=0.01)
    assert second.seconds["u280"] == 0.5
    assert [fit.mean_error is None for fit in accuracy if fit.model in ("cpu-core", "u280")] == [False, False, True]
    assert pipeline.plan(chain).period > 0


def test_a_time_is_never_less_than_the_step_takes():
    chain, _ = pipeline.profile({"nap": lambda _: time.sleep(0.02)}, [None], repeats=1)
    assert min(chain.at()[0].seconds.values()) >= 0.02


def test_a_step_that_fails_while_profiling_is_named():
    with pytest.raises(InputError, match="invert failed on input 1: ZeroDivisionError"):
        pipeline.profile({"invert": lambda number: 1 / number}, [1, 0])


def test_an_fpga_step_calls_the_users_kernel_only_on_real_hardware():
    step = pipeline.Step("spmm", lambda value: "reference", fpga=lambda value, number: f"card {number}")
    card, stand_in = (LocalDevice("u280", "fpga", (0,), number=2, emulated=emulated) for emulated in (False, True))
    assert (card.prepare(step)(None), card.runs(step)) == ("card 2", True)
    assert (stand_in.prepare(step)(None), stand_in.runs(step)) == ("reference", False)
    assert not card.runs(pipeline.Step("gemm", abs))


@pytest.mark.parametrize(("kind", "ticks"), [("cpu", [3, 1, 3]), ("fpga", [2, 1, 2])])
def test_the_callers_copies_count_only_where_they_take_the_stages_cores(kind, ticks):
    program = pipeline.Program([pipeline.Step(name, abs, lambda value, _: value) for name in "abc"])
    unit = LocalDevice("unit", kind, tuple(os.sched_getaffinity(0)), torch.get_num_threads())
    samples, _ = time_program(program, [1], [unit], MedianTimer(1, itertools.count().__next__))
    assert [sample.seconds for sample in samples] == ticks
