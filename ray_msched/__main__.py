from ray_msched.frontend.cli import main

main()
