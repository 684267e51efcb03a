"""Runs a command, and prints the CPU time that it and all its descendants took."""

import json
import resource
import subprocess
import sys

if __name__ == "__main__":
    subprocess.run(sys.argv[1:], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(json.dumps({"cpu_seconds": usage.ru_utime + usage.ru_stime}))
