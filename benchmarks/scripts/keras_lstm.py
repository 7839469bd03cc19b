"""Keras: two LSTMs read scikit-learn's digits pixel by pixel."""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import keras
from sklearn.datasets import load_digits

images, labels = load_digits(return_X_y=True)
images, labels = images[:256, :, None].astype("float32") / 16, labels[:256]

keras.utils.set_random_seed(0)
layers = [keras.layers.LSTM(128, return_sequences=True), keras.layers.LSTM(128), keras.layers.Dense(10)]
model = keras.Sequential([keras.Input((64, 1)), *layers])
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

report = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print("loss", logs["loss"]))
print("training")
model.fit(images, labels, batch_size=64, epochs=int(sys.argv[1]), shuffle=False, verbose=0, callbacks=[report])
print("evaluation", model.evaluate(images, labels, batch_size=64, verbose=0))
print("prediction", abs(model.predict(images, batch_size=64, verbose=0)).mean())
