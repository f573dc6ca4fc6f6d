"""Opening, cutting and running ONNX files."""

import itertools
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from duetto import DuettoError, InputError
from duetto.models import BackendError, UncutWarning, open_model
from duetto.platform.chains.files import read_mix, write_mix
from duetto.platform.formats.topologies import load_topology
from duetto.policies.colocation.profiling import profile_network
from duetto.policies.inference import backends, extras
from duetto.policies.inference.local_devices import LocalDevice, local_devices
from duetto.policies.inference.models import reopen_model
from duetto.policies.inference.profiling import MedianTimer
from tests.support.onnx_models import Builder, assert_same, tokens, uncut, write_encoder

CORE = LocalDevice("core", "cpu", tuple(os.sched_getaffinity(0)))
ROWS = [("x", TensorProto.FLOAT, ["rows", 64])], [("y", TensorProto.FLOAT, ["rows", 64])]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("onnx") / "encoder.onnx")


@pytest.fixture(scope="module")
def model(encoder):
    return open_model(encoder)


def staged(steps, cuts):
    """Run the steps as stages would, with the steps and every value between them serialised."""
    ends = itertools.pairwise([0, *cuts, len(steps)])
    runs = [CORE.prepare(*pickle.loads(pickle.dumps(steps[first:stop]))) for first, stop in ends]

    def run(value):
        for function in runs:
            value = CORE.deserialise(CORE.serialise(function(value)))
        return value

    return run


def block_by_block(model):
    return staged(model.steps, range(1, len(model.steps)))


def devices_of(tmp_path, *units):
    (path := tmp_path / "board.yaml").write_text(f"nodes: [{{name: board, devices: [{', '.join(units)}]}}]")
    return local_devices(load_topology(path))


def test_the_signature_names_inputs_outputs_and_varying_dimensions(model):
    assert list(map(str, model.signature.inputs)) == [
        "input_ids: int64[batch, sequence]",
        "attention_mask: int64[batch, sequence]",
    ]
    assert str(model.signature.outputs[2]) == "pooled: float32[batch, 32]"
    assert model.signature.check(model.example) == {"batch": 1, "sequence": 128}


def test_a_transformer_is_cut_where_only_its_state_its_mask_and_an_early_output_cross(model):
    costs = [sum(layer.estimated_cost for layer in layers) for layers in model.layers]
    assert max(costs) < sum(costs) / 4
    crossing = [len(step.function.leaving) for step in model.steps[:-1]]
    assert sum(count <= 3 for count in crossing) >= 7


@pytest.mark.parametrize("seed", range(4))
def test_any_split_gives_the_uncut_outputs_at_any_size(model, encoder, seed):
    random = np.random.default_rng(seed)
    cuts = sorted(random.choice(range(1, len(model.steps)), seed * 2, replace=False))
    run, whole = staged(model.steps, cuts), uncut(encoder)
    for batch, sequence in ((1, 1), (3, 7), (2, 200)):
        assert_same(run(tokens(batch, sequence)), whole(tokens(batch, sequence)))


def test_consecutive_blocks_run_as_one_session(model, monkeypatch):
    opened, open_session = [], backends.Provider.open_session
    monkeypatch.setattr(backends.Provider, "open_session", lambda *given: opened.append(1) or open_session(*given))
    CORE.prepare(*model.steps[1:5])
    assert len(opened) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": np.ones((2, 1), np.int64)}, "sequence is 5 elsewhere"),  # It would broadcast.
        ({"attention_mask": np.ones(5, np.int64)}, r"has the shape \[5\]; the model takes \[batch, sequence\]"),
        ({"input_ids": np.ones((2, 5))}, "has the type float64; the model takes int64"),
        ({"input_ids": np.ones((0, 5), np.int64)}, "batch is at least 1"),
        ({"input_ids": [[1]]}, "not a numpy array"),
        ({"ids": np.ones(1)}, "no input 'ids'"),
    ],
)
def test_a_wrong_input_is_an_error(model, change, message):
    with pytest.raises(InputError, match=message):
        model.steps[0].function(tokens(2, 5) | change)


def test_external_data_is_read_through_a_hub_caches_links_but_not_from_elsewhere(tmp_path, encoder):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    path = write_encoder(blobs / "model.onnx", save_as_external_data=True, location="model.data")
    assert_same(block_by_block(open_model(path))(tokens(2, 9)), uncut(encoder)(tokens(2, 9)))
    (snapshot / "model.onnx").symlink_to(path.rename(blobs / "1a"))
    with pytest.raises(InputError, match=r"keeps its weights in 'model\.data', which is not beside it"):
        open_model(snapshot / "model.onnx")
    (snapshot / "model.data").symlink_to((blobs / "model.data").rename(blobs / "2b"))
    assert_same(block_by_block(open_model(snapshot / "model.onnx"))(tokens(2, 9)), uncut(encoder)(tokens(2, 9)))
    (snapshot / "model.data").unlink()
    (snapshot / "model.data").symlink_to((blobs / "2b").rename(tmp_path / "private"))
    with pytest.raises(InputError, match="outside its own folder"):
        open_model(snapshot / "model.onnx")


def test_a_graph_with_a_branch_shared_weights_and_nodes_out_of_order_is_cut_correctly(tmp_path):
    add = Builder()
    shared = add.Transpose(add.normal(64, 64))
    early = add.MatMul("x", shared)
    late = add.MatMul(add.Tanh(add.MatMul(early, add.normal(64, 64))), shared)
    add.Neg(late)  # Nothing uses this.
    branches = {
        f"{name}_branch": helper.make_graph(
            [helper.make_node(operation, [early, late], [name])], name, [], [onnx.ValueInfoProto(name=name)]
        )
        for name, operation in (("then", "Add"), ("else", "Sub"))
    }
    add.If(add.Greater(add.ReduceSum(late, keepdims=0), np.float32(0)), name="y", **branches)
    add.nodes.reverse()
    path = add.save(tmp_path / "branch.onnx", *ROWS)
    model = open_model(path, input_shape=(32, 64))
    assert len(model.steps) == 3
    for sign in (1, -1):
        arrays = {"x": sign * model.example["x"]}
        assert_same(block_by_block(model)(arrays), uncut(path)(arrays))


def test_a_model_of_one_layer_runs_whole_and_says_so(tmp_path):
    add = Builder()
    add.MatMul("x", add.normal(64, 64), name="y")
    with pytest.warns(UncutWarning, match="runs whole"):
        assert [step.name for step in open_model(add.save(tmp_path / "one.onnx", *ROWS)).steps] == ["whole"]


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"\x08\x08\x3a\xff\x7f"])
def test_a_file_that_is_no_model_is_named(tmp_path, content):
    (path := tmp_path / "broken.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"broken\.onnx is not an ONNX model"):
        open_model(path)


def test_an_example_is_converted_to_the_models_types_only_where_no_value_is_lost(encoder, tmp_path):
    ids = np.arange(6, dtype=">i4").reshape(2, 3)
    np.savez_compressed(path := tmp_path / "example.npz", attention_mask=np.ones((2, 3), bool), input_ids=ids)
    np.testing.assert_array_equal(open_model(encoder, example=path).example["input_ids"], ids.astype(int), strict=True)
    for arrays, message in (
        ({"input_ids": ids + 0.5, "attention_mask": ids}, "has the type float64"),
        ({"input_ids": ids}, "'attention_mask' is missing"),
        ({"input_ids": ids + 1000, "attention_mask": ids}, r"fails on input_ids: int64\[2, 3\]"),
        ({"input_ids": np.array([{}])}, r"not an \.npz file of numeric arrays"),
    ):
        np.savez(path, **arrays)
        with pytest.raises(InputError, match=message):
            open_model(encoder, example=path)


def test_a_profile_survives_its_file_and_refuses_a_model_that_has_changed(tmp_path):
    path = write_encoder(tmp_path / "encoder.onnx", layers=2)
    np.savez(example := tmp_path / "example.npz", **tokens(2, 40))
    network = profile_network("encoder", open_model(path, example=example), [CORE], MedianTimer(1))
    assert network.sizes == {"batch": 2, "sequence": 40}
    write_mix([network], tmp_path / "mix.yaml")
    assert read_mix(tmp_path / "mix.yaml") == (network,)
    reopened = reopen_model(network)
    assert_same(block_by_block(reopened)(tokens(1, 4)), uncut(path)(tokens(1, 4)))
    write_encoder(path, layers=3)
    with pytest.raises(InputError, match="profile it again"):
        reopen_model(network)
    with pytest.raises(DuettoError, match="has changed since the model was opened"):
        CORE.prepare(*reopened.steps)


@pytest.mark.parametrize("kind", ["npu", "gpu", "fpga"])
def test_a_missing_provider_is_an_error_even_on_a_device_that_was_not_found(model, tmp_path, kind):
    devices = devices_of(tmp_path, f"{{kind: {kind}, model: card, provider: VitisAIExecutionProvider}}")
    with pytest.raises(BackendError, match="'card' needs VitisAIExecutionProvider"):
        profile_network("encoder", model, devices, MedianTimer(1))
    absent = LocalDevice("card", kind, CORE.cpus, emulated=True, backend=devices[0].backend)
    assert absent.runs(model.steps[0])
    with pytest.raises(BackendError, match="'card' needs VitisAIExecutionProvider"):
        absent.prepare(*model.steps)


def test_a_provider_leaves_operations_to_the_cpu_only_if_the_unit_allows_it(model, tmp_path):
    """The Azure provider is in every build. It runs none of the standard operations, and makes no calls for them."""
    devices = devices_of(
        tmp_path,
        "{kind: npu, model: strict, provider: AzureExecutionProvider}",
        "{kind: npu, model: lenient, provider: AzureExecutionProvider, cpu_fallback: true}",
        "{kind: npu, model: plain, provider: CPUExecutionProvider}",
    )
    with pytest.warns(UserWarning, match="'strict' will not run any step: AzureExecutionProvider lacks"):
        network = profile_network("encoder", model, devices, MedianTimer(1))
    assert {tuple(kernel.seconds) for kernel in network.kernels} == {("lenient", "plain", "cpu-core")}


def test_a_units_options_reach_its_provider(tmp_path):
    options = "provider: CPUExecutionProvider, provider_options: {device_id: 'card{number}', threads: 4}"
    _, second, _ = devices_of(tmp_path, *(f"{{kind: npu, model: {name}, count: 2, {options}}}" for name in "ab"))
    assert second.backend.provider_for("npu", second.number, "b").options == {"device_id": "card2", "threads": "4"}
    with pytest.raises(InputError, match="names no provider"):
        devices_of(tmp_path, "{kind: npu, model: a, cpu_fallback: true}")


def test_a_missing_library_is_named_with_its_command(encoder, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == "onnxruntime" else name)
    with pytest.raises(DuettoError, match=r"needs onnxruntime; install with: pip install 'duetto\[onnx\]'"):
        open_model(encoder)


def test_running_an_onnx_model_loads_no_torch_and_turns_telemetry_off(encoder):
    code = f"""
import os, sys
from duetto import pipeline
from duetto.models import open_model
model = open_model({str(encoder)!r})
pipeline.profile(model, [model.example], repeats=1)
print("torch" in sys.modules, os.environ["ORT_DISABLE_TELEMETRY"])
"""
    guard = (  # If Duetto imported ONNX Runtime without the variable, this would stop it before it could send anything.
        "import os, sys\nsys.addaudithook(lambda event, given: event == 'import' and given[0] == 'onnxruntime'"
        " and 'ORT_DISABLE_TELEMETRY' not in os.environ and os._exit(3))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, "-c", guard + code], capture_output=True, text=True, env=environment)
    assert done.stdout.split() == ["False", "1"], done.stderr
