from tandem.cluster.cli import main

main()
