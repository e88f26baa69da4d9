"""Atomic writes, manifests, locks, the cache, downloads, object stores and the Hugging Face hub."""
