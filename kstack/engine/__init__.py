"""Running a stack: levels, tasks, the runner, the pool, the cache and its fingerprints."""
