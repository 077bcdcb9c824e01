# Several GPUs of one machine, with trainable weights, gradients and Adam's state sharded among them.
# On a machine with none, the processes share its CPU.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2  # one for each GPU
num_machines: 1
fsdp_config:
  fsdp_version: 2
