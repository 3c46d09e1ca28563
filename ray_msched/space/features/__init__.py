"""Features of a candidate, read from its schedule without lowering it."""

from ray_msched.space.features.per_store import PerStoreFeature, store_features

__all__ = ["PerStoreFeature", "store_features"]
