"""Functions of float32 that are one instruction each.

Triton takes them from libdevice, and linking that holds Python's lock for a third of the time that compiling does.
"""

import triton
import triton.language as tl

HAS_ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def _instruction(NAME: tl.constexpr, x):
    return tl.inline_asm_elementwise(NAME + " $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def exp2(x):
    return _instruction("ex2.approx.ftz.f32", x) if HAS_ASSEMBLY else tl.exp2(x)


@triton.jit
def log2(x):
    return _instruction("lg2.approx.ftz.f32", x) if HAS_ASSEMBLY else tl.log2(x)


@triton.jit
def rsqrt(x):
    return _instruction("rsqrt.approx.ftz.f32", x) if HAS_ASSEMBLY else tl.rsqrt(x)


@triton.jit
def floor(x):
    return _instruction("cvt.rmi.ftz.f32.f32", x) if HAS_ASSEMBLY else tl.floor(x)
