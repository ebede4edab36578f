import os

# Before torch is imported: replicas share few cores, and bit-equality needs one thread count throughout.
os.environ["OMP_NUM_THREADS"] = "1"
