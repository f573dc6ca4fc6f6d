import pytest
from hypothesis import given
from hypothesis import strategies as st

from duetto.platform.errors import InputError
from duetto.platform.units import format_duration, format_size, parse_duration, parse_size

DURATIONS = {"90s": 90, "2H": 7200, "1h 30m": 5400, "1.5 min": 90, "250ms": 0.25, "1:30:00": 5400, "2-12:00:00": 216000}
SIZES = {"4096": 4096, "512M": 512 << 20, "16GiB": 16 << 30, "1.5 g": 3 << 29, "2GB": 2 * 10**9, "1e3": 1000, "7B": 7}


@pytest.mark.parametrize("text", DURATIONS)
def test_durations(text):
    assert parse_duration(text) == DURATIONS[text]


@pytest.mark.parametrize("text", ["", "90", "-5s", "1:60:00", "2 fortnights", "1e999s", "nan", "h"])
def test_what_is_not_plainly_a_duration_is_refused(text):
    with pytest.raises(InputError, match="is not a duration"):
        parse_duration(text)


def test_a_duration_with_one_colon_is_refused_with_both_readings():
    with pytest.raises(InputError, match="write 1m30s or 1h30m"):
        parse_duration("1:30")


def test_only_in_a_file_is_a_bare_number_seconds():
    assert parse_duration("90", bare_is_seconds=True) == 90


@pytest.mark.parametrize("text", SIZES)
def test_sizes(text):
    assert parse_size(text) == SIZES[text]


@pytest.mark.parametrize("text", ["", "-1", "1,5G", "16 gigs", "1e30", "1e999", "G"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(InputError, match="size"):
        parse_size(text)


def test_amounts_are_written_in_a_readable_unit():
    written = [format_duration(seconds) for seconds in (0, 0.0025, 119, 5400, 11520, 86400 * 400)]
    assert written == ["0 s", "2.5 ms", "119 s", "90 min", "3.2 h", "400 d"]
    assert [format_size(size) for size in (0, 1023, 1536, 3 << 29)] == ["0 B", "1023 B", "1.5 KiB", "1.5 GiB"]


@given(st.floats(1e-6, 8e7), st.integers(0, 2**50))
def test_what_is_written_reads_back_nearly_the_same(seconds, size):
    assert parse_duration(format_duration(seconds).replace(",", "")) == pytest.approx(seconds, rel=0.006)
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.001)
