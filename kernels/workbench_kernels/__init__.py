"""Fused CPU kernels for Paddle, each beside the plain operator sequence that it replaces.

One module a kernel. Each has `plain` and `fused` with the same signature, and `fused` is held to
`plain` in value and gradient by the tests. The fused versions are Numba code that works in place
on Paddle's own float32 buffers.
"""
