from tokend.daemon.cli import main

main()
