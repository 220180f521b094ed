import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxis
from jaxis.distributions.convert import as_distribution
from jaxis.distributions.tilt import Tilt, Tilted
from jaxis.distributions.uniform import Box
from jaxis.weights.verdict import Fault

VERSION_1 = Path(__file__).parent / "version_1.npz"
TILT = Tilt(*map(np.float32, ([1.0], [[2.0]], [[[1.0]]], [[[1.0]]], [0.0])))


class Pair(NamedTuple):
    second: object
    first: object


class Logistic:
    def __init__(self, center):
        self.center = center

    def from_normal(self, z):
        return self.center + jax.scipy.special.logit(jax.scipy.special.ndtr(z))

    def sample(self, key):
        return self.center + jax.random.logistic(key)

    def log_prob(self, x):
        return jax.scipy.stats.logistic.logpdf(x, self.center)


def fixture_run(key):
    """The question that the version 1 file answers, with jax.random.key(0)."""

    def f(x):
        return {"square": x**2, "tails": (x > 1, x < -2)}

    return jaxis.expectation(key, f, jaxis.Gaussian(0.0), n=2000, proposal=jaxis.Gaussian(0.0, 1.5))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.npz"


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), a, b)


def with_header(path, change):
    with np.load(VERSION_1) as file:
        members = dict(file)
    header = json.loads(members["jaxis"].tobytes())
    change(header, members)
    np.savez(path, **members | {"jaxis": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def test_every_built_in_proposal_comes_back_the_same(path):
    normal = jaxis.Gaussian(0.0)
    parts = {
        "full": jaxis.Gaussian([0, 1], cov=[[2, 1], [1, 2]]),
        "pair": Pair(jaxis.StudentT(3, 1.0, 2.0), jaxis.Categorical([0.0, -np.inf])),
        "list": [
            Box(0.0, np.inf),
            jaxis.Mixture([normal, jaxis.Uniform(0, 1)], [1, 3]),
            Tilted(normal, TILT),
        ],
    }
    jaxis.save(path, proposal := as_distribution(parts, "proposal"))
    assert_same(jaxis.load(path), proposal)
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_a_version_1_file_loads_and_merges_with_other_keys_only(path):
    old, new = jaxis.load(VERSION_1), fixture_run(jax.random.key(1))
    assert old.n == 2000 and old.reliable and old.proposal.scale == 1.5
    jaxis.save(path, new)
    assert_same(jaxis.load(path), new)
    merged = jaxis.merge(old, jaxis.load(path))
    exact = {"square": 1.0, "tails": (stats.norm.sf(1), stats.norm.sf(2))}
    scores = jax.tree.map(lambda a, b, error: abs(a - b) / error, merged.value, exact, merged.stderr)
    assert merged.n == 4000 and max(jax.tree.leaves(scores)) < 4
    with pytest.raises(ValueError, match="same key"):
        jaxis.merge(old, fixture_run(jax.random.key(0)))


def test_a_proposal_on_a_foreign_base_needs_that_base_again(path):
    proposal = Tilted(as_distribution(Logistic(1.0), "target"), TILT)
    jaxis.save(path, proposal)
    assert_same(jaxis.load(path, target=Logistic(1.0)), proposal)
    with pytest.raises(ValueError, match="target="):
        jaxis.load(path)
    with pytest.raises(ValueError, match="another distribution"):
        jaxis.load(path, target=Logistic(1.01))
    estimate = jaxis.load(VERSION_1)
    jaxis.save(path, dataclasses.replace(estimate, proposal=proposal))
    assert_same(jaxis.load(path), dataclasses.replace(estimate, proposal=None))


def test_a_users_own_pytree_comes_back_by_its_field_names(path):
    class Results(eqx.Module):
        upper: jax.Array
        lower: jax.Array

    jaxis.save(path, dataclasses.replace(jaxis.load(VERSION_1), value=Results(np.float32(2), np.float32(1))))
    assert list(jaxis.load(path).value.items()) == [("upper", 2), ("lower", 1)]


def test_faults_are_read_by_name(path):
    def renumber(header, members):
        header["faults"] = {"HEAVY_TAIL": 1, "NOT_YET_INVENTED": 2}
        members["tree/faults"][0] = 1

    with_header(path, renumber)
    assert jaxis.load(path).faults.tolist() == [Fault.HEAVY_TAIL, 0, 0]


def test_bad_files_are_refused_by_name(path):
    content = VERSION_1.read_bytes()
    for length in (0, 3, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            jaxis.load(path)
    with_header(path, lambda header, _: header.update(version=2))
    with pytest.raises(ValueError, match="newer"):
        jaxis.load(path)
    with_header(path, lambda _, members: members.update({"tree/ess": np.float64(1)}))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jaxis.load(path)
    np.savez(path, x=np.zeros(3))
    with pytest.raises(ValueError, match="not written by jaxis"):
        jaxis.load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(file, **_):
        file.write(b"PK")
        raise OSError("No space left on device")

    jaxis.save(path, jaxis.Gaussian(1.0))
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxis.save(path, jaxis.Gaussian(2.0))
    assert jaxis.load(path).mean == 1 and len(list(path.parent.iterdir())) == 1


def test_only_estimates_and_proposals_are_saved(path):
    with pytest.raises(TypeError, match="Estimate"):
        jaxis.save(path, jnp.zeros(3))
    with pytest.raises(TypeError, match="first argument"):
        jaxis.save(jaxis.Gaussian(0.0), path)
    with pytest.raises(ValueError, match="traced"):
        jax.make_jaxpr(lambda mean: jaxis.save(path, jaxis.Gaussian(mean)))(0.0)
