import subprocess

from benchmarks.measure import python

# Each in a process of its own: a child's peak memory starts from its parent's.
for name in ("write", "memory", "ids", "finetuning", "read", "read_s3", "scale", "plan"):
    subprocess.run(python(f"benchmarks.{name}"), check=True)
