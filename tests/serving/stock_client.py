"""Checks the endpoint of test_routes.py with tritonclient, in a process of its own because that starts gevent."""

import sys

import numpy as np
import tritonclient.http as triton

TOKEN = {"Authorization": "Bearer right"}


def check_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata(headers=TOKEN)["extensions"]
    for model in client.get_model_repository_index(headers=TOKEN):
        assert client.is_model_ready(model["name"], headers=TOKEN)
    assert not client.is_model_ready("absent", headers=TOKEN)
    assert not client.is_model_ready("one", "2", headers=TOKEN)
    assert not client.is_model_ready("one")
    described = client.get_model_metadata("one", headers=TOKEN)
    assert described["inputs"] == described["outputs"] == [{"name": "x", "datatype": "INT8", "shape": [-1, 2]}]


def check_inference(client, binary, compression):
    """Each input is named after its type. The client sends half floats only in binary."""
    arrays, inputs, outputs = {}, [], []
    for tensor in client.get_model_metadata("types", headers=TOKEN)["inputs"]:
        name = tensor["name"]
        arrays[name] = np.arange(6).reshape(3, 2).astype(name)
        inputs.append(triton.InferInput(name, [3, 2], tensor["datatype"]))
        inputs[-1].set_data_from_numpy(arrays[name], binary or name == "float16")
        outputs.append(triton.InferRequestedOutput(name, binary_data=False))
    outputs = None if binary else outputs
    result = client.infer("types", inputs, "1", outputs, "7", headers=TOKEN, request_compression_algorithm=compression)
    assert result.get_response()["id"] == "7"
    assert all(("data" in output) != binary for output in result.get_response()["outputs"])
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)


with triton.InferenceServerClient(sys.argv[1], network_timeout=120) as connected:
    check_metadata(connected)
    for settings in ((True, None), (False, None), (True, "gzip"), (False, "deflate")):
        check_inference(connected, *settings)
