"""Whole models from huggingface.co. They need the [models] extra."""
