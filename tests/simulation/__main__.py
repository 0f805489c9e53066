"""Run the simulation, or replay a run that failed.

python -m tests.simulation [--seed 0] [--runs 1] [--faults 1000] [--log]
"""

import argparse
import time
import traceback

from tests.simulation.simulation import Simulation

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--runs", type=int, default=1, help="with this many consecutive seeds")
parser.add_argument("--faults", type=int, default=1000)
parser.add_argument("--log", action="store_true", help="print every fault, call and log record")
arguments = parser.parse_args()

failed = False
for seed in range(arguments.seed, arguments.seed + arguments.runs):
    simulation, began = Simulation(seed, print if arguments.log else None), time.process_time()
    try:
        simulation.run(arguments.faults)
    except Exception as error:
        failed = True
        print(f"seed {seed} FAILED:", *traceback.format_exception(error, limit=-3), sep="\n")
    faults, cpu = simulation.faults.counts.total(), time.process_time() - began
    print(f"seed {seed}: {faults} faults in {simulation.seconds:.0f} virtual s and {cpu:.1f} s of CPU")
    print(f"  {dict(simulation.clients.counts + simulation.changes.counts)}\n  digest {simulation.digest}", flush=True)
raise SystemExit(failed)
