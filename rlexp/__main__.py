from rlexp.cli.main import main

main()
