# One remote machine that drives, builds and times. Fill in its address and the user, then: ray up one-machine.yaml
cluster_name: ray-msched-one

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: []

auth:
  ssh_user: tuner

# Ray's default start commands first end every Ray process on the machine, whoever started it.
head_start_ray_commands:
  - >-
    export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 RAY_worker_niceness=0;
    (: </dev/tcp/127.0.0.1/6379) 2>/dev/null ||
    ray start --head --port=6379 --resources='{"TPU":0}' --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - "true"
