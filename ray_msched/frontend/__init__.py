"""What users call: `tune`, `load` and `build`, which `ray_msched` exports, and the command line."""
