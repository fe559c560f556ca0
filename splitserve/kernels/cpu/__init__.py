"""Native CPU kernels: C in `csrc/`, built once per instruction set and called through ctypes."""
