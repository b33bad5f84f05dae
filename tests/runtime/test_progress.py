import pytest

from sightword.runtime.parallel import ordered_map
from sightword.runtime.progress import check_cancelled, use_cancellation_check


def test_cancellation_check_in_pool_worker_stops_work():
    def cancel():
        raise InterruptedError

    def run_pool():
        return list(ordered_map(lambda _: check_cancelled(), range(4), worker_count=2))

    with use_cancellation_check(cancel), pytest.raises(InterruptedError):
        run_pool()
    assert len(run_pool()) == 4
