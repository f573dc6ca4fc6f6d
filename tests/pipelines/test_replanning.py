import random

from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Chain, FittedKernel
from duetto.platform.topology import DeviceGroup, Link, Node, Topology
from duetto.policies.pipelines.replanning import Replanner

# The FPGA should have `spmm` for a sparse graph, and the GPU for a dense one.
SPARSE, DENSE = {"nonzeros": 1}, {"nonzeros": 6}
KERNELS = (
    FittedKernel("spmm", {"gpu": {"constant": 0.03}, "fpga": {"nonzeros": 0.01}}, memory={"nonzeros": 1}),
    FittedKernel("gemm", {"gpu": {"constant": 0.01}, "fpga": {"constant": 0.02}}),
)


def switches(inputs, reconfiguration=0.0, memory=None):
    groups = (DeviceGroup("gpu", "gpu"), DeviceGroup("fpga", "fpga", reconfiguration=reconfiguration, memory=memory))
    pool = DevicePool.of(Topology((Node("host", devices=groups),), links=(Link(("gpu", "fpga"), 1e9),)))
    replanner = Replanner(pool)
    return [index for index, features in enumerate(inputs) if replanner.observe(Chain(KERNELS).at(features))][1:]


def test_a_lasting_shift_is_followed_once_it_has_paid_for_the_switch():
    inputs = [SPARSE] * 50 + [DENSE] * 300
    [cheap], [dear] = switches(inputs), switches(inputs, reconfiguration=3.0)
    assert 50 < cheap < 65
    assert dear - cheap in range(120, 130)  # Each item repays 30 ms of the 3 s, less a margin of 6 ms.


def test_a_burst_that_cannot_pay_for_a_switch_causes_none():
    assert switches(([SPARSE] * 80 + [DENSE] * 20) * 5, reconfiguration=1.0) == []


def test_noise_about_the_point_where_two_plans_tie_causes_no_flapping():
    rng = random.Random(0)
    assert len(switches({"nonzeros": rng.uniform(2.5, 3.5)} for _ in range(1000))) <= 1


def test_swings_just_long_enough_to_tempt_a_switch_soon_stop_doing_so():
    made = switches(([SPARSE] * 70 + [DENSE] * 50) * 15, reconfiguration=0.8)
    assert 0 < len(made) <= 5
    assert made[-1] < 900


def test_an_item_too_large_for_the_plan_switches_at_once():
    assert switches([SPARSE] * 5 + [DENSE], reconfiguration=100.0, memory=3) == [5]
