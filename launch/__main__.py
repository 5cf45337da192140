"""The `jhash` command, which runs the launcher named by its first argument."""

import runpy
import sys

import jhash

COMMANDS = {
    "embed": "turn images and texts into a data file",
    "train": "train one method and score it",
    "sweep": "compare methods, code lengths and hyperparameters",
    "index": "encode a collection into an index",
    "search": "query an index",
    "evaluate": "score a saved model, or codes from any framework",
}


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print("usage: jhash COMMAND [--flag=value ...]; jhash COMMAND --help lists its flags\n")
        print("\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items()))
    elif command == "--version":
        print(f"jhash {jhash.__version__}")
    elif command in COMMANDS:
        del sys.argv[0]
        runpy.run_module(f"{__package__}.{command}", run_name="__main__")
    else:
        choices = ", ".join(COMMANDS)
        print(f"error: unknown command {command!r}; choose from {choices}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
