"""`tune`, `load` and `build`, which `ray_msched` exports: their options, session, progress and result."""
