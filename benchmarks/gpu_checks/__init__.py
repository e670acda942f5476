"""The parts of benchmarks/gpu_check.py. Each measuring part is a generator of rows for the report."""
