from sm_launch.cli import main

main()
