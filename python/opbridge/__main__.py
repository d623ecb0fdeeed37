"""The command line: ``python -m opbridge``."""

import argparse
import json
import signal
import sys

from opbridge import _inspect


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m opbridge")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="describe a module, graph, params file or bundle")
    inspect.add_argument("file")
    form = inspect.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--dot", action="store_true", help="draw the graph, for Graphviz")
    return parser


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    try:
        description = _inspect.describe(options.file, list_nodes=options.dot)
    except RuntimeError as error:
        sys.exit(str(error))
    if options.json:
        print(json.dumps(description, indent=2))
    elif not options.dot:
        print("\n".join(_inspect.summary(description)))
    elif "node_list" in description:
        print("\n".join(_inspect.dot(description)))
    else:
        sys.exit(f"{options.file}: it holds no graph that --dot can draw.")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Ends quietly when piped into `head`.
    main(sys.argv[1:])
