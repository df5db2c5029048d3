import subprocess

from benchmarks.measure import python

# Each in a process of its own: a child's peak memory starts from its parent's.
for name in ("targets", "serial", "memory", "ids", "finetuning", "read_s3", "scale", "plan"):
    subprocess.run(python(f"benchmarks.{name}"), check=True)
