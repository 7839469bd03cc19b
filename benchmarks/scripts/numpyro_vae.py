"""NumPyro: a variational autoencoder of scikit-learn's digits."""

import sys

import jax
import numpyro
import numpyro.distributions as dist
from jax.example_libraries import stax
from numpyro.infer import SVI, Trace_ELBO
from sklearn.datasets import load_digits

encoder = stax.serial(stax.Dense(512), stax.Relu, stax.Dense(512), stax.Relu, stax.Dense(32))
decoder = stax.serial(stax.Dense(512), stax.Relu, stax.Dense(512), stax.Relu, stax.Dense(64))


def model(batch: jax.Array) -> None:
    decode = numpyro.module("decoder", decoder, (len(batch), 16))
    with numpyro.plate("batch", len(batch)):
        z = numpyro.sample("z", dist.Normal(0, 1).expand([16]).to_event(1))
        numpyro.sample("pixels", dist.Bernoulli(logits=decode(z)).to_event(1), obs=batch)


def guide(batch: jax.Array) -> None:
    encode = numpyro.module("encoder", encoder, batch.shape)
    mean, scale = jax.numpy.split(encode(batch), 2, axis=1)
    with numpyro.plate("batch", len(batch)):
        numpyro.sample("z", dist.Normal(mean, jax.nn.softplus(scale)).to_event(1))


images = (load_digits().data[:1024] > 7).astype("float32")
svi = SVI(model, guide, numpyro.optim.SGD(1e-6), Trace_ELBO())
state, update = svi.init(jax.random.key(0), images), jax.jit(svi.update)
print("training")
for _ in range(int(sys.argv[1])):
    state, loss = update(state, images)
    print("loss", loss)
