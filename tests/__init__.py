import os

# Tests run many processes on few cores, where a thread that spins while it waits starves the one it waits for.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
