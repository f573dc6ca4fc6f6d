"""Tables of per-layer times, and the file of measured loads. The samples' numbers are invented."""

from pathlib import Path

import pytest

from duetto import InputError
from duetto.platform.chains.kernels import Kernel, Network
from duetto.platform.chains.rock_pi_tables import RockPiTables, is_rock_pi
from duetto.platform.chains.timing_tables import read_layer_table
from duetto.policies.colocation.measurements import append_measurement, read_measurements

SAMPLES = Path(__file__).with_name("samples")


def test_a_layer_table_has_a_row_for_each_block_and_model():
    detector = (Kernel("stem", {"gpu": 0.0035, "big": 0.0065}, 1_600_000), Kernel("boxes", {"big": 0.0025}, 400))
    tracker = (Kernel("match", {"little": 0.0055}, 64),)
    assert read_layer_table(SAMPLES / "layer_times.csv") == [Network("detector", detector), Network("tracker", tracker)]
    assert not is_rock_pi(SAMPLES / "layer_times.csv")


def test_rock_pi_tables_are_read_at_the_highest_frequencies_with_loading_in_the_first_layer():
    assert is_rock_pi(SAMPLES / "Layers.csv")
    [network] = RockPiTables(SAMPLES / "Layers.csv").networks()
    first, second = network.kernels
    assert first.seconds == pytest.approx({"big": 0.007, "little": 0.019, "gpu": 0.004})
    assert second.seconds == pytest.approx({"big": 0.0035, "little": 0.0095, "gpu": 0.0015})
    assert (first.transfers, second.transfers) == ({"gpu": {"big": 0.00125}, "big": {"gpu": 0.0005}}, {})


def test_a_rock_pi_layer_has_times_only_for_the_units_measured_at_its_level():
    first, second = RockPiTables(SAMPLES / "Layers.csv").network("tiny", [(0, -1), (4, 0)]).kernels
    assert (first.seconds, second.seconds) == (pytest.approx({"big": 0.027}), pytest.approx({"gpu": 0.0025}))


def test_a_rock_pi_table_with_a_missing_layer_is_refused(tmp_path):
    (path := tmp_path / "Layers.csv").write_text((SAMPLES / "Layers.csv").read_text().replace(",1,task", ",2,task"))
    with pytest.raises(InputError, match="not numbered from 0 without gaps"):
        RockPiTables(path).networks()


def test_measurements_that_release_0_1_0_wrote_are_read_and_written_unchanged(tmp_path):
    [measured] = read_measurements(SAMPLES / "measurements.jsonl")
    assert (measured.mappings.tolist(), measured.loads.ravel().tolist()) == ([[1, 0]], [0.006, 0.004])
    assert measured.model.loads(measured.mappings).ravel() == pytest.approx([(0.002 + 0.001 + 0.002) * 1.25, 0.003])
    append_measurement(tmp_path / "again", measured.model, measured.mappings[0], measured.loads[0])
    assert (tmp_path / "again").read_text() == (SAMPLES / "measurements.jsonl").read_text()
