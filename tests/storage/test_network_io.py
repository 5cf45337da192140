import flax.linen as nn
import jax
import numpy as np
import pytest

import jhash
from jhash import layers
from jhash.networks.flax_modules import HashNetwork, make_hashable
from jhash.networks.registry import NETWORKS


def define_network(activation):
    class Network(nn.Module):
        width: int = 8
        scale: float = 1.0

        @nn.compact
        def __call__(self, rows, train=False):
            hidden = nn.BatchNorm(not train)(nn.Dense(self.width)(rows))
            return activation(self.scale * hidden)

    return Network


Network = define_network(nn.relu)


def build_model(rows, **modules):
    hashers = {}
    for view, module in modules.items():
        variables = HashNetwork(module, 16).init(jax.random.key(0), rows)
        hashers[view] = (layers.FlaxNetwork(variables, make_hashable(module), 16, rows.dtype.name),)
    return jhash.Model(hashers, bits=16, shapes=tuple((view, rows.shape[1:]) for view in modules))


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory, features):
    path = tmp_path_factory.mktemp("network")
    jhash.save(path, build_model(features, image=Network()))
    return path


def test_load_assigns_supplied_networks_to_their_views(features, tmp_path):
    def build_networks():
        return nn.Sequential([nn.Dense(4), nn.tanh]), Network(scale=2.0)

    model = build_model(features, **dict(zip(("image", "text"), build_networks(), strict=True)))
    jhash.save(tmp_path, model)
    loaded = jhash.load(tmp_path, networks=(Network(), *build_networks()[::-1]))
    assert loaded.compute_fingerprint() == model.compute_fingerprint()
    for view in model.hashers:
        expected = jhash.project(model, features, view)
        np.testing.assert_array_equal(jhash.project(loaded, features, view), expected)


def test_load_rebuilds_a_builtin_network(features, tmp_path, monkeypatch):
    monkeypatch.setitem(NETWORKS, "Network", Network)
    jhash.save(tmp_path, build_model(features, image=Network(width=3)))
    assert jhash.load(tmp_path).hashers["image"][0].network == Network(width=3)


@pytest.mark.parametrize(
    ("networks", "message"),
    [
        ((), r"Network\(width=8, scale=1.0\).*networks=\(Network\(\),\)"),
        ((Network,), "pass a tuple such as"),
        ((Network(width=9),), "no supplied network reproduces"),
        ((Network(scale=1.01),), "no supplied network reproduces"),
        ((define_network(nn.gelu)(),), "no supplied network reproduces"),
    ],
    ids=["missing", "class", "other-shapes", "other-field", "other-code"],
)
def test_load_rejects_a_missing_or_changed_network(saved_path, networks, message):
    with pytest.raises(jhash.InputError, match=message):
        jhash.load(saved_path, networks=networks)
