from kerascov.cli import main

main()
