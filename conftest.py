import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from hypothesis import settings

import jaxis

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxis=jaxis, key=jax.random.key(0))


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def reference_data():
    """The folder of data whose licences keep them out of this repository."""
    if "JAXIS_REFERENCE_DATA" not in os.environ:
        pytest.skip("JAXIS_REFERENCE_DATA is not set")
    return Path(os.environ["JAXIS_REFERENCE_DATA"])
