# Several machines. Run the same command on each, with its own --machine_rank.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2  # over all machines
num_machines: 2
machine_rank: 0
main_process_ip: 127.0.0.1  # set this to the address of machine 0
main_process_port: 29500
rdzv_backend: static
same_network: true
