"""Makes the models that the demo, the tests and the benchmarks run."""
