from ray_msched.cli.app import main

main()
