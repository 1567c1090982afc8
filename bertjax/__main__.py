from bertjax.cli import main

main()
