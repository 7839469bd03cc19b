"""A classifier's twin in PyTorch, and that twin exported to ONNX Runtime."""

import io
import warnings

import numpy as np
import onnxruntime
import torch

from benchmarks.contenders import pytorch
from benchmarks.inputs import Arrays
from benchmarks.program import Program
from benchmarks.twins.classifiers import MODELS
from benchmarks.twins.layers import Layers


def describe() -> dict[str, str]:
    return pytorch.describe() | {"onnxruntime": onnxruntime.__version__}


class _Twin(torch.nn.Module):
    def __init__(self, name: str, weights: Arrays) -> None:
        super().__init__()
        self.model, self.layers = MODELS[name], Layers({}, weights)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(self.layers, x)


def prepare(name: str, weights: Arrays, x: np.ndarray, exports: bool) -> Program:
    """Each gets its images in the layout that it is fastest with."""
    torch.set_grad_enabled(False)
    twin, images = _Twin(name, weights).eval(), torch.tensor(x).movedim(-1, 1)
    twin(images)  # It makes the layers.
    if not exports:
        return Program(lambda: twin(images), lambda logits: {"logits": logits.numpy()})
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(twin, (images,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, feed = onnxruntime.InferenceSession(file.getvalue(), options), {"x": images.contiguous().numpy()}
    return Program(lambda: session.run(None, feed), lambda results: {"logits": results[0]})
