import pytest

from duetto.platform.hardware import Links, by_model, sites_of
from duetto.platform.topology import DeviceGroup, Link, Node


def test_like_devices_share_a_site_and_are_numbered_within_their_kind():
    groups = [("gpu", "a", 2), ("fpga", "f", 1), ("gpu", "b", 1), ("gpu", "a", 1)]
    sites = sites_of(Node("n", cpus=1.5, devices=tuple(DeviceGroup(*group) for group in groups)))
    assert [(site.model, site.size, site.numbers) for site in sites] == [
        ("cpu", 1500, ()),
        ("a", 3000, (0, 1, 3)),
        ("f", 1000, (0,)),
        ("b", 1000, (2,)),
    ]


def test_data_goes_over_a_direct_link_or_else_through_the_hosts():
    links = Links([Link(("cpu", "a"), 10, 1), Link(("b", "cpu"), 5), Link(("a", "a"), 100)], bandwidth=2)
    assert links.direct("a", "b") is None
    assert links.route("a", "a").seconds(100) == pytest.approx(1)
    assert links.route("a", "b").seconds(100) == pytest.approx(1 + 10 + 20)
    assert links.route("a", "a", same_node=False).seconds(100) == pytest.approx(11 + 50 + 11)
    assert links.route("cpu", "other").seconds(100) == 0


def test_a_model_that_is_described_twice_has_the_worst_figures():
    (group,) = by_model([DeviceGroup("gpu", "a", 2, memory=8, watts=1), DeviceGroup("gpu", "a", watts=3)]).values()
    assert (group.count, group.memory, group.watts) == (3, 8, 3)
