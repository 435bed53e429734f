from rankrun._cli.main import main

main()
