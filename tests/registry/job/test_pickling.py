"""A `Job` that a user's checkpoint holds can be unpickled after the job has ended."""

import pickle

import pytest

from registry.errors import InputError


def test_the_state_of_a_job_that_release_0_2_0_pickled_loads_as_ended():
    job_state = pickle.loads(b"cregistry.job.running\n_unpickled\n(cpathlib\nPath\n(V/gone\ntRI1\ntR.")
    with pytest.raises(InputError, match="after it had ended"):
        job_state.log(("loss",), None, [1.0])
