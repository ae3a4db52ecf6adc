"""The activation of a gated MLP, inside a kernel. SiLU and tanh's GELU are both `x * sigmoid(u)` for some u of x."""

import triton
import triton.language as tl


@triton.jit
def _exponent(x, ACTIVATION: tl.constexpr):
    """u, and its derivative."""
    if ACTIVATION == "silu":
        u, slope = x, 1.0
    else:
        tl.static_assert(ACTIVATION == "gelu_pytorch_tanh", "A gated MLP's activation is silu or gelu_pytorch_tanh.")
        linear: tl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi), as 1 + tanh(z) is 2 * sigmoid(2 * z)
        u, slope = linear * x * (1 + 0.044715 * x * x), linear * (1 + 3 * 0.044715 * x * x)
    return u, slope


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    return x * tl.sigmoid(_exponent(x, ACTIVATION)[0])


@triton.jit
def activation_slope(x, ACTIVATION: tl.constexpr):
    u, slope = _exponent(x, ACTIVATION)
    sigmoid = tl.sigmoid(u)
    return sigmoid * (1 + x * (1 - sigmoid) * slope)
