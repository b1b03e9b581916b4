"""Shards that are fetched whole, into a cache of a bounded size."""
