"""Tiny models, planted faults and independent hosts, shared by the tests and the benchmarks."""
