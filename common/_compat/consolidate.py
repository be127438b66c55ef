from common.run.checkpoint.consolidate import main

if __name__ == "__main__":
    main()
