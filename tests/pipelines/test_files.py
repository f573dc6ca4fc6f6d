import gzip
import itertools
from pathlib import Path

import numpy as np
import pytest

from duetto.platform.chains.files import read_chain, write_chain
from duetto.platform.chains.fitting import Sample, fit_accuracy, fit_chain
from duetto.platform.chains.graph_files import read_graph
from duetto.platform.chains.timing_tables import read_samples
from duetto.platform.errors import InputError

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file"):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def test_amounts_may_have_units_or_be_formulas(saved):
    text = "kernels: [{name: 7, seconds: {3090: 4ms, u280: {constant: 1e-3, rows * width: 1e-6}}, output_bytes: 1MiB}]"
    chain = read_chain(saved(text))
    [kernel] = chain.at({"rows": 100, "width": 20})
    assert (kernel.name, kernel.output_bytes) == ("7", 2**20)
    assert kernel.seconds == pytest.approx({"3090": 0.004, "u280": 0.003})
    with pytest.raises(InputError, match="depend on the feature 'width'"):
        chain.at({"rows": 1})


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ("{name: fft, seconds: {v100: -1}}", "'fft': its time on 'v100' is negative"),
        ("{name: fft, seconds: {v100: -4ms}}", "'fft': its time on 'v100' is negative"),
        ("{name: fft, seconds: {v100: {rows: -1}}}", "'fft': its time on 'v100' is negative"),
        ("{name: fft, seconds: {v100: }}", "'fft': its time on 'v100' is missing"),
        ("{name: fft, seconds: {v100: .nan}}", "'fft': its time on 'v100' is nan"),
        ("{name: fft, seconds: {v100: fast}}", "'fft': its time on 'v100': 'fast' is not a duration"),
        ("{name: fft}", "'fft' has no time"),
        ("{name: fft, seconds: {v100: 1}, output_bytes: -5}", "'fft': output_bytes is negative"),
        ("{name: fft, seconds: {v100: {rows+1: 1}}}", "not a product"),
        ("{name: fft, second: {v100: 1}}", "unknown field `second`"),
    ],
)
def test_a_bad_kernel_is_named(saved, kernel, cause):
    with pytest.raises(InputError, match=cause):
        read_chain(saved(f"kernels: [{kernel}]"))


def test_a_newer_file_is_refused(saved):
    with pytest.raises(InputError, match="version 2"):
        read_chain(saved("version: 2\nkernels: [{name: a, seconds: {v100: 1}}]"))


def timed(seconds):
    sizes = itertools.product((1e3, 4e3, 2e4), (3, 40), (32, 128, 512))
    inputs = [{"rows": rows, "nonzeros": rows * degree, "width": width} for rows, degree, width in sizes]
    return [Sample("k", "v100", each, seconds(**each), 4 * each["rows"] * each["width"]) for each in inputs]


def test_a_fit_finds_the_true_terms_through_noise_and_survives_its_file(tmp_path):
    rng = np.random.default_rng(0)
    samples = timed(lambda rows, nonzeros, width: (2e-5 + 1e-10 * nonzeros * width) * rng.lognormal(0, 0.03))
    chain = fit_chain(samples)
    assert chain.kernels[0].seconds["v100"] == pytest.approx({"constant": 2e-5, "nonzeros*width": 1e-10}, rel=0.1)
    assert chain.kernels[0].output_bytes == {"rows*width": 4}
    assert 0.005 < fit_accuracy(samples)[0].mean_error < 0.06
    assert list(chain.extrapolations({"rows": 1e6, "nonzeros": 1e6, "width": 64})) == ["rows"]
    write_chain(chain, tmp_path / "chain.yaml")
    assert read_chain(tmp_path / "chain.yaml") == chain


def test_the_error_is_on_inputs_that_were_not_fitted():
    """Two points fit a line exactly; only leaving one of three out shows that it is no line."""
    samples = [Sample("k", "v100", {"rows": rows}, seconds) for rows, seconds in ((1, 1.0), (2, 2.0), (3, 1.0))]
    assert fit_accuracy(samples)[0].worst_error > 0.4
    assert fit_accuracy(samples[:2] * 5)[0].mean_error is None


def test_the_sample_table_gives_its_kernels_in_order():
    spmm, gemm = fit_chain(read_samples(SAMPLES / "times.csv")).at({"rows": 3000})
    assert (spmm.name, spmm.seconds["v100"], spmm.output_bytes) == ("spmm", pytest.approx(0.0065), 768_000)
    assert (gemm.name, gemm.seconds) == ("gemm", pytest.approx({"v100": 0.0015}))


def test_a_table_reads_alike_from_a_spreadsheet(saved):
    clean = read_samples(saved("kernel,model,seconds,rows\nspmm,v100,0.25,1000\n"))
    assert clean == [Sample("spmm", "v100", {"rows": 1000}, 0.25)]
    assert read_samples(saved("\ufeffTimes\r\n\r\nKernel;Model;Seconds;Rows\r\nspmm;v100;0,25;1000\r\n")) == clean


@pytest.mark.parametrize(("cell", "cause"), [("-1", "is negative"), ("", "is missing")])
def test_a_bad_time_in_a_table_is_named(saved, cell, cause):
    with pytest.raises(InputError, match=f"line 3, seconds: .*{cause}, for kernel 'gemm'"):
        read_samples(saved(f"kernel,model,seconds\nspmm,v100,1\ngemm,v100,{cell}\n"))


@pytest.mark.parametrize(
    "content",
    [
        "10 20\n20 300\n20 10\n",
        "\ufeff# a comment\r\nsource,target,weight\r\n10,20,0.5\r\n\r\n20,300,1",
        "%%MatrixMarket matrix coordinate pattern symmetric\r\n3 3 2\r\n2 1\r\n3 2",
        gzip.compress(b"a\tb\nb\tc\n", mtime=0),
    ],
)
def test_one_graph_in_many_spellings(saved, content):
    assert read_graph(saved(content)).toarray().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 2\n3\n", "line 2"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 4 1\n1 1\n", "square"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 99999999999\n1 1\n", "promises"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 1\n", "[Tt]runcated"),
    ],
)
def test_a_bad_graph_is_refused(saved, content, cause):
    with pytest.raises(InputError, match=cause):
        read_graph(saved(content))


@pytest.mark.parametrize(
    ("name", "degrees"), [("citations.txt", [3, 3, 2, 3, 2, 2, 3, 1, 1]), ("mesh.mtx", [2, 3, 3, 2])]
)
def test_the_sample_graphs_count_each_edge_once_in_each_direction(name, degrees):
    assert read_graph(SAMPLES / name).sum(axis=1).tolist() == degrees


@pytest.mark.parametrize(
    ("name", "rows", "nonzeros"),
    [("cora.cites", 2708, 2 * 5278), ("nasa4704.mtx", 4704, 104_756), ("cryg2500.mtx", 2500, 12_349)],
)
def test_public_graphs_have_their_published_sizes(shared, name, rows, nonzeros):
    graph = read_graph(shared / "data/matrices" / name)
    assert (graph.shape[0], graph.nnz) == (rows, nonzeros)
