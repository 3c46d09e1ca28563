"""Run an experiment from the head of a cluster. Its results go to ~/ray-msched/NAME/ there.

    ray job submit --working-dir experiments -- python submit.py resnet50.toml
    ray submit cluster.yaml experiments/submit.py -- '~/experiments/resnet50.toml' --detach

`ray submit` copies this file alone, so the second needs the experiment on the head already.
`ray-msched submit cluster.yaml experiments/resnet50.toml` sends it all. See docs/cluster.md.
"""

import sys

if __name__ == "__main__":
    try:
        from ray_msched.frontend.cli import main
    except ImportError as error:
        sys.exit(f"error: {error}. Install ray-msched on every node, for {sys.executable}.")
    main(["head", *sys.argv[1:]])
