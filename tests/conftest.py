import os

# Test workers run side by side, and thread pools would only have them wait on each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
