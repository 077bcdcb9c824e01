# One GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
num_machines: 1
