"""Benchmarks of pgtasks beside its peers. Run `python -m benchmarks --help`."""
