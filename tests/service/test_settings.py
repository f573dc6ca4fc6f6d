import socket

import pytest

from duetto import InputError
from duetto.actors.scheduler.settings import load_config
from duetto.platform.core.rules import LIVE_RULES
from duetto.platform.home import Home


@pytest.fixture
def plan(tmp_path):
    def make(*overrides, policy=None, **options):
        return load_config(
            Home(tmp_path), options, overrides, topology=None, policy=policy, config=None, config_dir=None
        )

    return make


def test_the_defaults_are_this_machine_dual_loopback_and_the_live_rules(plan):
    made = plan()
    assert (made.topology, made.policy_name, made.settings.is_local) == (None, "dual", True)
    assert (made.settings.rules.ageing, made.settings.rules.fair_share) == (LIVE_RULES.ageing, LIVE_RULES.fair_share)


def test_options_beat_overrides_which_beat_the_file(plan, tmp_path):
    (tmp_path / "nodes.yaml").write_text("nodes: [{name: solo}]")
    (tmp_path / "config.yaml").write_text(
        "policy: fifo\ntopology: nodes.yaml\nkeep_for: 2d\nkeep_jobs: 5\nport: 1\nrules: {quotas: {ann: {gpus: 4}}}"
    )
    made = plan("keep_jobs=7", "port=2", "rules.quotas.bob.memory=1GiB", "rules.ageing=null", port=0)
    settings = made.settings
    assert (made.policy_name, made.topology.nodes[0].name) == ("fifo", "solo")
    assert (settings.keep_for, settings.keep_jobs, settings.port, settings.rules.ageing) == (172800, 7, 0, None)
    assert (settings.rules.quotas["ann"].gpus, settings.rules.quotas["bob"].memory) == (4, 2**30)
    assert plan(policy="sjf").policy_name == "sjf"


@pytest.mark.parametrize(
    ("overrides", "options", "cause"),
    [
        ([], {"listen": "0.0.0.0"}, "--insecure"),
        ([], {"tls_cert": "a.pem"}, "both"),
        ([], {"tls_cert": "a.pem", "tls_key": "b.pem"}, "a.pem"),
        ([], {"port": 70000}, "port"),
        (["rules.quota.ann.gpus=1"], {}, "quota"),
        (["keep_for=soon"], {}, "not a duration"),
        (["keepfor=1d"], {}, "keepfor"),
        (["keep_for"], {}, "key=value"),
    ],
)
def test_a_mistake_is_named(plan, overrides, options, cause):
    with pytest.raises(InputError, match=cause):
        plan(*overrides, **options)


def test_a_port_in_use_is_named(plan):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="already in use"):
        plan(port=taken.getsockname()[1])
