import pytest

from mcqr_dist import cluster
from tests.real.support import assert_kills_change_nothing


@pytest.mark.parametrize(("job", "seeds"), [("auto", range(7)), ("blocks", range(7, 14)), ("bootstrap", range(14, 20))])
def test_killing_a_worker_at_twenty_moments_never_changes_the_result(home, store, job, seeds):
    cluster.up("local", workers=2)
    assert_kills_change_nothing("local", store, job, seeds)
