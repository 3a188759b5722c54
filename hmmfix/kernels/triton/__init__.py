"""The GPU kernels. They import Triton, so only `kernels.fused` loads them, and only to build one."""
