"""Running levels: fingerprints, the cache, units of work and the pool."""
