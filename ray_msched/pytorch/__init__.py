"""PyTorch models: their ATen graphs as fused expressions, tuning those, and the torch.compile backend."""
