from determined_lite.cli import main

main()
