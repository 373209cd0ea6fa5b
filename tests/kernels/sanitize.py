"""The cases on the GPU, for NVIDIA's compute-sanitizer to watch. `make sanitize` runs it.

Each array gets an allocation of its own, of just its size, so that a step past its end is seen.
A regular expression as the argument chooses cases by name. The default leaves out the real sizes, which take long.
"""

import re
import sys

import cupy
from chain_programs import REAL, SMALL, check_without_a_graph
from kernel_cases import CASES
from kernel_harness import check_case, fits_the_card, on_gpu

cupy.cuda.set_allocator(None)
wanted = sys.argv[1] if sys.argv[1:] else "^(?!.*real)"
chosen = [name for name in CASES if re.search(wanted, name) and fits_the_card(name)]
for name in chosen:
    print(name, flush=True)
    check_case(on_gpu, name)
programs = {name: program for name, program in (SMALL | REAL).items() if re.search(wanted, f"chain-{name}")}
for name, program in programs.items():
    print(f"chain-{name}", flush=True)
    check_without_a_graph(program, cupy.asarray, cupy.asnumpy)
print(f"{len(chosen)} cases and {len(programs)} chains match NumPy")
