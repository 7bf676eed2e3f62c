"""Runs a kernel's PTX on a CPU, thread by thread, and raises `Fault` where a GPU would go wrong or might.

It checks bounds, alignment, reads of what nothing wrote, and races, in global and in shared memory. It knows nothing
of the machine code that the driver makes from the PTX, and it works out approximate instructions exactly.

| module | job |
| --- | --- |
| `program` | parses the text |
| `table` | finds what an opcode does. `arithmetic`, `warps` and `transfers` fill it, and are where to add one |
| `lanes` | the registers of many threads, as arrays |
| `memory`, `races` | the two memories, and their checks |
| `launch` | steps through the program, and counts |
| `plans` | compiles and runs a plugin by its plan, with no TensorRT |
"""

from tests.support.ptx.launch import Counts, run_kernel
from tests.support.ptx.program import Fault

__all__ = ["Counts", "Fault", "run_kernel"]
