import os
from itertools import product

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import t as student

from duetto.platform.formats.topologies import load_topology
from duetto.platform.topology import Node, SharedResource
from duetto.platform.workflows import sampling
from duetto.platform.workflows.contention import GAINS, THRESHOLDS
from duetto.platform.workflows.counters import CounterLayout, Readings
from duetto.platform.workflows.simulation import WorkflowArrival, WorkflowScenario, WorkflowSimulation
from duetto.policies.workflows.calibration import learn_parameters
from duetto.policies.workflows.counter_network import LEVELS, MODEL_ERROR, CounterNetwork, moments
from duetto.policies.workflows.loading import load_policy
from duetto.workflows import Task, Variant, Workflow

SHARED = (
    SharedResource("core", "core", (0, 1)),
    SharedResource("bus", "memory", (0, 1)),
    SharedResource("link", "pcie", fpgas=(0,)),
)
LAYOUT = CounterLayout(Node("n", cpus=2, shared=SHARED))
PARAMETERS = np.stack([GAINS + 0.1, THRESHOLDS + 0.033])  # no threshold lies on a level, where the slope jumps
STATES = np.array(list(product(range(len(LEVELS)), repeat=3)))


def evidence(seed):
    """A random prior, and readings of a state drawn from it, some of them missing."""
    random, size = np.random.default_rng(seed), len(LAYOUT.types)
    prior = random.dirichlet(np.full(len(LEVELS), 3), 3)
    excess = np.maximum(0, [random.choice(LEVELS, p=row) for row in prior] - PARAMETERS[1, LAYOUT.types])
    values = (LAYOUT.weights * PARAMETERS[0, LAYOUT.types] * excess).sum(axis=1) + random.normal(0, 0.08, size)
    return prior, Readings(values, random.uniform(0.1, 0.3, size), random.choice([0, 2, 5, 9], size))


def log_joint(parameters, prior, readings):
    """Of every combination of levels, written out from the definition."""
    total = np.log(prior[np.arange(3), STATES]).sum(axis=1)
    for kind, weights, mean, deviation, number in zip(LAYOUT.types, LAYOUT.weights, *readings, strict=True):
        if number:
            value = np.maximum(0, LEVELS[STATES] - parameters[1, kind]) @ (weights * parameters[0, kind])
            total += student.logpdf(value, number - 1, mean, np.sqrt(deviation**2 / number + MODEL_ERROR**2))
    return total


@pytest.mark.parametrize("seed", range(4))
def test_posterior_and_gradient_agree_with_exact_enumeration(seed):
    prior, readings = evidence(seed)
    joint = log_joint(PARAMETERS, prior, readings)
    exact = [np.bincount(levels, np.exp(joint - logsumexp(joint))) for levels in STATES.T]
    slopes = np.zeros_like(PARAMETERS)
    for index in np.ndindex(PARAMETERS.shape):
        moved = PARAMETERS.copy()
        moved[index] += 1e-6
        slopes[index] = (logsumexp(log_joint(moved, prior, readings)) - logsumexp(joint)) / 1e-6

    network = CounterNetwork(LAYOUT, PARAMETERS, samples=250_000)
    posterior = network.infer(prior, readings)
    assert np.abs(posterior.marginals() - exact).max() < 0.01
    assert np.linalg.norm(network.gradient(posterior, readings) - slopes) < 0.03 * np.linalg.norm(slopes)
    served = CounterNetwork(LAYOUT, PARAMETERS).infer(prior, readings)
    assert moments(served.marginals())[0] == pytest.approx(exact @ LEVELS, abs=0.1)  # 128 samples: one level


def test_missing_counters_widen_the_belief():
    full = {"busy.0": 0.5, "busy.1": 0.5, "cpu_pressure": 0, "stalls.0": 0.15, "cache_misses.0": 0.35}
    without_perf = {name: value for name, value in full.items() if name.startswith(("busy", "cpu"))}
    network, flat = CounterNetwork(LAYOUT, PARAMETERS), np.ones((3, len(LEVELS)))
    both, cheap, none = (
        moments(network.infer(flat, LAYOUT.summarise([sample] * 5)).marginals())[1]
        for sample in (full, without_perf, {})
    )
    assert both[1] < cheap[1] / 2
    assert cheap[0] < none[0] / 2
    assert none == pytest.approx(LEVELS.std(), abs=0.01)


def test_gains_are_learnt_without_seeing_utilisations():
    gains = learn_parameters(reports=700)[0]
    strong = GAINS >= 0.7
    assert gains[strong] == pytest.approx(GAINS[strong], abs=0.2)
    assert np.abs(gains - GAINS)[strong].mean() < 0.1


def test_the_belief_finds_intense_kernels_and_follows_utilisation():
    tasks = [Task(str(n), cpu=Variant(estimate=2 + n % 5 / 3), kernel=f"k{n % 6}") for n in range(240)]
    policy, errors = load_policy("critical-path"), []
    run = WorkflowSimulation(
        WorkflowScenario([WorkflowArrival(0, Workflow(tasks))], load_topology("server"), 3), policy
    )
    while run.advance():
        run.decide()
        errors.append(np.minimum(1, policy.belief.demand()) - run.contention.utilisation())
    believed = np.array([policy.belief.intensities[policy.belief.row(f"k{n}")] for n in range(6)])
    true = np.array([run.contention.intensity(f"k{n}") for n in range(6)])
    assert np.sqrt(np.mean(np.square(errors))) < 0.2
    assert np.corrcoef(believed[:, :2].ravel(), true[:, :2].ravel())[0, 1] > 0.8


def test_real_samples_have_every_cpu():
    samples = sampling.take_samples()
    assert len(samples) == sampling.SAMPLES
    assert {f"busy.{n}" for n in range(len(os.sched_getaffinity(0)))} <= set().union(*samples)
    assert all(0 <= value <= 1 for sample in samples for value in sample.values())


def test_pressure_is_the_share_of_time_stalled(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling.time, "monotonic", iter([10.0, 12.0]).__next__)
    (tmp_path / "cpu").write_text("some avg10=0.00 total=1000000\nfull avg10=0.00 total=0\n")
    present, absent = sampling.pressure_meter("cpu", tmp_path), sampling.pressure_meter("memory", tmp_path)
    (tmp_path / "cpu").write_text("some avg10=9.00 total=1500000\nfull avg10=0.00 total=7\n")
    assert (present(), absent()) == ({"cpu_pressure": 0.25}, {})


def test_perf_counts_real_events():
    cpu_clock = (1, 0)  # kept by the kernel, so it exists on virtual machines too
    with sampling.perf_meter("clock", [min(os.sched_getaffinity(0))], cpu_clock, cpu_clock, full=2) as meter:
        sampling.time.sleep(0.05)
        sample = meter()
    if not sample:
        pytest.skip("perf_event_open is not permitted")
    assert 0.1 < sample["clock.0"] < 1
