from _whynan_launcher import main

main()
