"""Runs the soak test briefly. Only a long run with `soak/run` shows whether memory and the catalog stop growing."""

import pytest

from harness.cluster import Cluster
from soak.gauges import Gauge, gauges
from soak.load import Load


def test_appends_upserts_and_deletes_outlive_a_round_of_kills(cluster: Cluster) -> None:
    load = Load(cluster, keep_rows=5)
    with load.running():
        for _ in load.victims:
            load.kill_next()
        writers = load.workload.writers
        load.workload.wait_until(lambda: all(writer.must_lack for writer in writers), "a delete of each writer's rows")
    assert load.workload.faults(), "no kill was felt"
    for gauge in gauges(load.survivors, cluster.catalog):
        assert gauge.read() > 0, gauge.name


@pytest.mark.parametrize(
    ("samples", "is_level"),
    [
        pytest.param([min(10 * step, 100) for step in range(30)], True, id="warming up"),
        pytest.param([100 + 200 * (step == 28) for step in range(30)], True, id="a spike"),
        pytest.param([100 + step for step in range(30)], False, id="a leak"),
    ],
)
def test_only_lasting_growth_fails_the_soak(samples: list[float], is_level: bool) -> None:
    assert Gauge("memory", lambda: 0, share=0.05, amount=2, samples=samples).is_level() == is_level
