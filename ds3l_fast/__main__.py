from ds3l_fast.cli.app import main

main()
