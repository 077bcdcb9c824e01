# One process on the CPU, with all its cores.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_processes: 1
num_machines: 1
