from whynan._launcher import main

main()
