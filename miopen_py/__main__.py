from miopen_py.cli import main

main()
