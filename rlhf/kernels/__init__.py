"""The few operations that have a CPU and a CUDA form. Each is a plain PyTorch function first."""
