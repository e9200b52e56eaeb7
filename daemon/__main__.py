import sys


def main() -> None:
    try:
        from tokend.daemon import cli
    except KeyboardInterrupt:  # before the command line is there to handle it
        sys.exit(130)
    cli.main()


if __name__ == "__main__":
    main()
