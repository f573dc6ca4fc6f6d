import math
import socket
import threading
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duetto.actors.job_ray.demand import Demand, plan
from duetto.actors.job_ray.rendezvous import Rendezvous, find_head
from duetto.platform.errors import DuettoError

CPU, GPU = {"CPU": 1}, {"CPU": 1, "GPU": 1}
LARGEST = {"CPU": 4, "GPU": 2, "memory": math.inf}


def sizes(demands, free=None, most=8):
    return plan(demands, free or {}, LARGEST, most).new


def test_tasks_are_packed_into_jobs_no_larger_than_the_first():
    assert sizes([Demand((CPU,), 9)]) == [{"CPU": 4}, {"CPU": 4}, CPU]
    assert sizes([Demand(({"CPU": 16},), 2)]) == [{"CPU": 16}] * 2
    assert sizes([Demand(({"GPU": 0.25},), 9)]) == [{"CPU": 1, "GPU": 2}, GPU]
    assert sizes([Demand((GPU,)), Demand((CPU,))]) == [GPU, CPU]


def test_room_that_exists_or_is_on_its_way_is_used_first():
    result = plan([Demand((CPU,), 3)], {"head": CPU, 7: CPU, 8: {"CPU": 0.5}}, LARGEST, 8)
    assert (result.new, result.needed, result.over_limit) == ([CPU], {"head", 7}, False)


def test_a_placement_group_gets_all_its_bundles_or_none():
    spread = Demand((CPU,) * 3, spread=True)
    assert sizes([spread], {"head": {"CPU": 4}}) == [CPU, CPU]
    result = plan([spread, Demand((GPU,))], {7: CPU}, LARGEST, 1)
    assert (result.new, result.needed, result.over_limit) == ([GPU], set(), True)


def test_no_job_is_submitted_for_a_resource_that_jobs_do_not_have():
    custom, model = Demand(({"CPU": 1, "licence": 1},)), Demand(({"GPU": 1, "accelerator_type:V100": 0.001},), 2)
    result = plan([custom, model], {}, LARGEST, 8)
    assert (result.impossible, result.new) == ([custom], [{"CPU": 1, "GPU": 2, "accelerator_type:V100": 1}])


bundles = st.fixed_dictionaries(
    {"CPU": st.sampled_from([0.1, 1, 3, 9])}, optional={"GPU": st.sampled_from([0.5, 1, 4])}
)
demands = st.builds(Demand, st.lists(bundles, min_size=1, max_size=3).map(tuple), st.integers(1, 4), st.booleans())


@given(st.lists(demands, max_size=4), st.integers(0, 50))
def test_the_limit_holds_and_the_jobs_cover_the_demand(wanted, most):
    result = plan(wanted, {}, LARGEST, most)
    assert len(result.new) <= most
    for name in ("CPU", "GPU"):
        needed = sum(bundle.get(name, 0) * demand.copies for demand in wanted for bundle in demand.bundles)
        assert result.over_limit or sum(size.get(name, 0) for size in result.new) >= needed - 1e-6


def test_a_node_with_the_token_finds_the_head_and_hears_of_its_end():
    with closing(Rendezvous("127.0.0.1", 0, "secret")) as rendezvous:
        rendezvous.announce("127.0.0.1:1")
        with socket.create_connection(rendezvous.address):  # A caller that says nothing holds up nobody.
            with pytest.raises(DuettoError, match="is not the head of this job's"):
                find_head(*rendezvous.address, "another", 0)
            address, head = find_head(*rendezvous.address, "secret", 0)
        assert (address, head.poll()) == ("127.0.0.1:1", False)
    with head:
        assert head.poll(60)


def test_another_program_on_the_port_is_not_joined_and_never_sees_the_token():
    heard = []

    def answer():
        link, _ = listener.accept()
        with link:
            for message in (b"#CHALLENGE#" + b"x" * 20, b"#WELCOME#", b"wrong digest", b"127.0.0.1:1"):
                link.sendall(len(message).to_bytes(4) + message)
            heard.append(link.recv(4096))
            done.wait(60)

    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=answer)).start()
        with pytest.raises(DuettoError, match="is not the head"):
            find_head(*listener.getsockname(), "secret", 0)
        done.set()
        thread.join()
    assert heard[0]
    assert b"secret" not in heard[0]
