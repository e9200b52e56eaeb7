import gc
import sys


def main() -> None:
    gc.disable()  # imports make many objects and no garbage
    try:
        from tokend.daemon import cli
    except KeyboardInterrupt:  # before the command line is there to handle it
        sys.exit(130)
    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
