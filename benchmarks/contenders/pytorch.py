"""PyTorch's own layers, which use oneDNN where they can. Nothing here may import JAX."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from benchmarks.cases import GATES, GROUPS, POOLS, ROW_NORMS, Case
from benchmarks.inputs import EPSILON, NOT_DIFFERENTIATED, Arrays, join_blocks, stored_type
from benchmarks.program import Program

Tensors = dict[str, torch.Tensor]
Forward = Callable[[], torch.Tensor]

RECURRENT_MODULES = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "rnn": torch.nn.RNN}
RECURRENT_PARAMETERS = {
    "kernel": "weight_ih_l0",
    "recurrent_kernel": "weight_hh_l0",
    "projection": "weight_hr_l0",
    "bias": "bias_ih_l0",
    "recurrent_bias": "bias_hh_l0",
}


def describe() -> dict[str, str]:
    return {"torch": str(torch.__version__)}


def has_fast_bfloat16() -> bool:
    """Without AVX-512 its bfloat16 matrix products have no fast path: a step takes seconds."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def supports(case: Case) -> bool:
    return case.dtype != "bfloat16" or case.kind in ("batch_norm", *ROW_NORMS, *POOLS) or has_fast_bfloat16()


def prepare(case: Case, inputs: Arrays) -> Program:
    if case.kind == "brgemm":
        a, b = map(torch.from_numpy, join_blocks(**inputs))
        return Program(lambda: torch._int_mm(a, b), lambda product: {"output": product.numpy()})

    tensors = {name: _to_tensor(case, name, array) for name, array in inputs.items()}
    varied = {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items() if name not in NOT_DIFFERENTIATED}
    builders = dict.fromkeys(GATES, _recurrent) | dict.fromkeys(POOLS, _pool) | dict.fromkeys(ROW_NORMS, _row_norm)
    build = (builders | {"attention": _attention, "dense": _dense, "conv": _conv, "batch_norm": _batch_norm})[case.kind]
    forward = build(case, tensors | varied)
    leaves = list(varied.values())
    torch.set_grad_enabled(case.mode == "step")

    def step() -> tuple[torch.Tensor, ...]:
        output = forward()
        return output, *torch.autograd.grad(output, leaves, tensors["cotangent"])

    def to_arrays(results: tuple[torch.Tensor, ...]) -> Arrays:
        named = zip(["output", *varied], results, strict=False)
        return {name: _to_array(case, name, tensor) for name, tensor in named}

    return Program(step if case.mode == "step" else lambda: (forward(),), to_arrays)


def _to_tensor(case: Case, name: str, array: np.ndarray) -> torch.Tensor:
    """In PyTorch's own layout and memory. Channels-last data stays so, behind an NCHW view."""
    tensor = torch.tensor(array, dtype=getattr(torch, stored_type(case, name)))
    if case.kind == "conv" and name == "kernel":
        kernel = own_kernel(tensor, case.variant == "transposed")
        return kernel.clone(memory_format=torch.contiguous_format) if case.channel_axis == 1 else kernel
    if case.kind == "conv" or case.kind in POOLS:
        return tensor.movedim(-1, 1) if tensor.ndim > 1 and case.channel_axis != 1 else tensor
    if name.endswith(("kernel", "projection")):
        return tensor.T.contiguous()
    return tensor.movedim(case.channel_axis, 1) if case.kind.endswith("_norm") and tensor.ndim > 1 else tensor


def _to_array(case: Case, name: str, tensor: torch.Tensor) -> np.ndarray:
    array = tensor.detach().float().numpy()
    if case.kind == "conv" and name == "kernel":
        transposed, space = case.variant == "transposed", tuple(range(2, array.ndim))
        return np.flip(array, space).transpose(*space, 0, 1) if transposed else array.transpose(*space, 1, 0)
    if case.kind == "conv" or case.kind in POOLS:
        return np.moveaxis(array, 1, -1) if array.ndim > 1 and case.channel_axis != 1 else array
    if name.endswith(("kernel", "projection")):
        return array.T
    return np.moveaxis(array, 1, case.channel_axis) if case.kind.endswith("_norm") and array.ndim > 1 else array


def _dense(case: Case, tensors: Tensors) -> Forward:
    x, kernel, bias = tensors["x"], tensors["kernel"], tensors["bias"]
    return lambda: functional.linear(x, kernel, bias).relu_()


def _attention(case: Case, tensors: Tensors) -> Forward:
    *_, heads, key_heads, _ = case.shape
    mask, is_causal = tensors.get("open", tensors.get("bias")), case.variant == "causal"
    return lambda: functional.scaled_dot_product_attention(
        *(tensors[name].transpose(1, 2) for name in ("query", "key", "value")),
        mask,
        is_causal=is_causal,
        enable_gqa=heads != key_heads,
    ).transpose(1, 2)


def own_kernel(kernel: torch.Tensor, transposed: bool) -> torch.Tensor:
    """From `[*window, C, K]`, with channels last in memory."""
    space = list(range(kernel.ndim - 2))
    ordered = kernel.flip(space).movedim(-2, 0) if transposed else kernel.movedim(-1, 0)
    return ordered.contiguous().movedim(-1, 1)


def _conv(case: Case, tensors: Tensors) -> Forward:
    window = case.window
    operands = tensors["image" if case.variant == "first" else "x"], tensors["kernel"], tensors["bias"]
    if case.variant == "transposed":
        padding = window.size - 1 - window.padding
        spread = getattr(functional, f"conv_transpose{window.axes}d")
        return lambda: spread(*operands, window.input_dilation, padding).relu_()
    convolve = getattr(functional, f"conv{window.axes}d")
    return lambda: convolve(*operands, window.stride, window.padding, window.dilation, window.groups).relu_()


def _pool(case: Case, tensors: Tensors) -> Forward:
    window, pool = case.window, getattr(functional, f"{case.kind}2d")
    return lambda: pool(tensors["x"], window.size, window.stride, window.padding)


def _batch_norm(case: Case, tensors: Tensors) -> Forward:
    arguments = tensors["x"], tensors.get("mean"), tensors.get("var"), tensors["scale"], tensors["offset"]
    training, residual = case.variant != "inference", tensors["residual"]
    return lambda: functional.batch_norm(*arguments, training=training, eps=EPSILON).add_(residual).relu_()


def _row_norm(case: Case, tensors: Tensors) -> Forward:
    x, scale = tensors["x"], tensors["scale"]
    if case.kind == "rms_norm":
        return lambda: functional.rms_norm(x, scale.shape, scale.to(x.dtype), EPSILON)
    size = GROUPS if case.kind == "group_norm" else scale.shape
    return lambda: getattr(functional, case.kind)(x, size, scale, tensors["offset"], EPSILON)


def _recurrent(case: Case, tensors: Tensors) -> Forward:
    *_, features, hidden = case.shape
    options = {"proj_size": case.h_size} if case.variant == "projected" else {}
    module = RECURRENT_MODULES[case.kind](features, hidden, dtype=tensors["x"].dtype, **options)
    module.bias_hh_l0.requires_grad_(False).zero_()  # Only the GRU has a second bias of its own.
    for name, attribute in RECURRENT_PARAMETERS.items():
        if name in tensors:
            setattr(module, attribute, tensors[name])
    module.train(case.mode == "step")
    return lambda: module(tensors["x"])[0]
