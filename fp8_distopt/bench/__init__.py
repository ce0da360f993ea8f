"""The benchmarks of `fp8-distopt bench`. `docs/benchmarks.md` has their methods and results."""
