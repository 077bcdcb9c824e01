# Several GPUs of one machine. On a machine with none, the processes share its CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2  # one for each GPU
num_machines: 1
