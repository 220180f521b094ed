"""Importance-sampled training beside shuffled epochs, on Fashion-MNIST (Debian's dataset-fashion-mnist).

python benchmarks/minibatch.py tune [names]       every learning rate, on a seed of its own
python benchmarks/minibatch.py compare [names]    three other seeds, at the rates that tuning chose
"""

import functools
import gzip
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import best_seconds, print_table

from jaxis import minibatch

FOLDER = Path("/usr/share/datasets/fashion-mnist")
HIDDEN, BATCH, STEPS = 128, 128, 9360
RATES = (1e-3, 2e-3, 3e-3, 4e-3, 6e-3)
TUNING_SEED, SEEDS = 100, (0, 1, 2)
loss = optax.softmax_cross_entropy_with_integer_labels


def load(part):
    def read(name, header):
        return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header)

    images, labels = read(f"{part}-images-idx3-ubyte.gz", 16), read(f"{part}-labels-idx1-ubyte.gz", 8)
    return jnp.asarray(images.reshape(-1, 784)), jnp.asarray(labels, jnp.int32)


def model(params, pixels):
    (w1, b1), (w2, b2) = params
    return jax.nn.relu((pixels / 90 - 0.81) @ w1 + b1) @ w2 + b2


def start(key, rate, steps):
    """The first parameters and optimiser state, and the function that updates them."""
    shapes = zip(jax.random.split(key), ((784, HIDDEN), (HIDDEN, 10)), strict=True)
    params = [(jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1])) for key, shape in shapes]
    optimizer = optax.adam(lambda step: rate * (1 - step / steps))

    def update(carry, batch, weights):
        (params, state), (images, labels) = carry, batch
        gradient = jax.grad(lambda params: jnp.mean(weights * loss(model(params, images), labels)))(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state

    return (params, optimizer.init(params)), update


def by_epochs(key, rate, data, steps, batch_size=BATCH):
    start_key, key = jax.random.split(key)
    carry, update = start(start_key, rate, steps)
    size = len(data[1])
    per_epoch = size // batch_size

    def step(carry, rows):
        return update(carry, (data[0][rows], data[1][rows]), 1), None

    def epoch(carry, key):
        order = jax.random.permutation(key, size)[: per_epoch * batch_size]
        return jax.lax.scan(step, carry, order.reshape(per_epoch, batch_size))

    return jax.lax.scan(epoch, carry, jax.random.split(key, steps // per_epoch))[0][0]


def by_importance(key, rate, data, steps, score=minibatch.gradient_score, **settings):
    start_key, key = jax.random.split(key)
    carry, update = start(start_key, rate, steps)
    sampler = minibatch.Sampler(score(model, loss), BATCH, **settings)

    def step(both, _):
        carry, state = both
        batch, weights, state = sampler.draw(state, carry[0], data)
        return (update(carry, batch, weights), state), None

    return jax.lax.scan(step, (carry, sampler.init(key, data)), length=steps)[0][0][0]


# Each contender's training function, steps and tuned learning rate.
CONTENDERS = {
    "uniform": (by_epochs, STEPS, 3e-3),
    "uniform_short": (by_epochs, STEPS // 2, 3e-3),
    "uniform_double_batch": (functools.partial(by_epochs, batch_size=2 * BATCH), STEPS // 2, 4e-3),
    "default": (by_importance, STEPS // 2, 3e-3),
    "rescore_once_an_epoch": (functools.partial(by_importance, rescore_every=468), STEPS // 2, 3e-3),
    "presample": (functools.partial(by_importance, presample=5 * BATCH), STEPS // 2, 4e-3),
    "biased_loss": (
        functools.partial(by_importance, score=minibatch.loss_score, correction=0.5),
        STEPS // 2,
        3e-3,
    ),
}


@functools.partial(jax.jit, static_argnums=0)
def train(name, seed, rate, data):
    function, steps, _ = CONTENDERS[name]
    return function(jax.random.key(seed), rate, data, steps)


@jax.jit
def measure(params, data):
    """The mean loss, and the error rate in per cent."""
    logits = model(params, data[0])
    return jnp.mean(loss(logits, data[1])), 100 * jnp.mean(jnp.argmax(logits, axis=1) != data[1])


def tune(names, data):
    rows = [
        [name, *(f"{measure(train(name, TUNING_SEED, rate, data), data)[0]:.4f}" for rate in RATES)]
        for name in names
    ]
    print_table(["Training loss at rate", *RATES], rows)


def compare(names, data):
    test, trained = load("t10k"), {name: [] for name in names}

    def next_seed(name):
        trained[name].append(train(name, SEEDS[len(trained[name])], CONTENDERS[name][2], data))
        return trained[name][-1]

    # The first seed's run also compiles, so it is not timed.
    seconds = best_seconds({name: functools.partial(next_seed, name) for name in names}, len(SEEDS) - 1)
    rows = []
    for name, runs in trained.items():
        losses = ", ".join(f"{measure(params, data)[0]:.4f}" for params in runs)
        errors = ", ".join(f"{measure(params, test)[1]:.2f}" for params in runs)
        rows.append([name, *CONTENDERS[name][1:], seconds[name], losses, errors])
    print_table(["Sampling", "Steps", "Rate", "Seconds", "Training loss", "Test error, %"], rows)


if __name__ == "__main__":
    command, *names = sys.argv[1:] or ["compare"]
    {"tune": tune, "compare": compare}[command](names or list(CONTENDERS), load("train"))
