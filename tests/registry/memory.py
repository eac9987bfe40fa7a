"""Measure the peak memory that Python and NumPy allocate."""

import tracemalloc

MB = 1_000_000


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
