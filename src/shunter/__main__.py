from shunter.cli.main import main

main()
