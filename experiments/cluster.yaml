# Machines of your own, reached over ssh. Fill in the addresses, the user and the key, then: ray up cluster.yaml
# Each needs the same Python and ray-msched in its login shell, and some need a C compiler.
cluster_name: ray-msched

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: tuner
  ssh_private_key: ~/.ssh/ray-msched  # `ray up` copies it to the head, which starts the workers with it

# Ray's default start commands first end every Ray process on the machine, whoever started it.
# These start a node only where this cluster has none. The head has no CPUs, so it never times a kernel.
head_start_ray_commands:
  - >-
    export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 RAY_worker_niceness=0;
    (: </dev/tcp/127.0.0.1/6379) 2>/dev/null ||
    ray start --head --port=6379 --num-cpus=0 --resources='{"TPU":0}' --autoscaling-config=~/ray_bootstrap_config.yaml

# To restrict the workers, export RAY_MSCHED_ISA=x86-64-v3 or RAY_MSCHED_CORES=4 as well.
worker_start_ray_commands:
  - >-
    export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 RAY_worker_niceness=0;
    pgrep -f "[r]aylet .*--gcs-address=$RAY_HEAD_IP:6379" >/dev/null ||
    ray start --address=$RAY_HEAD_IP:6379 --resources='{"TPU":0}'
