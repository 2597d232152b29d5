"""Print the peak memory growth in MB and the seconds of reading one table. Linux only.

Arguments: the table, a small table that loads the code first, and the label column.
"""

import sys
from functools import partial

from measuring import read_memory_mb, time_job

from fwdfwd.data.readers.sources import read
from fwdfwd.data.schema import Schema


def main() -> None:
    path, warmup_path, target = sys.argv[1:]
    schema = Schema(target=target)
    read(warmup_path, schema=schema)
    initial_mb = read_memory_mb("VmHWM")
    seconds = time_job(partial(read, path, schema=schema))
    print(read_memory_mb("VmHWM") - initial_mb, seconds)


if __name__ == "__main__":
    main()
