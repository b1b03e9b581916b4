import difflib
import importlib
import sys
from typing import NoReturn

import vision_recipes
from util.cli import exit_with

COMMANDS = {name: f"main_{name}" for name in vision_recipes.RECIPES}
COMMANDS |= {name.replace("_", "-"): f"tools.{name}" for name in vision_recipes.TOOLS}
USAGE = f"usage: vision-recipes COMMAND [options]\ncommands: {', '.join(COMMANDS)}\nEach explains itself with --help."


def main() -> NoReturn:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
        sys.exit(0)
    if name.replace("_", "-") not in COMMANDS:
        hint = "".join(f' Did you mean "{close}"?' for close in difflib.get_close_matches(name, COMMANDS, n=1))
        print(f'error: there is no command "{name}".{hint}\n{USAGE}', file=sys.stderr)
        sys.exit(2)
    command = importlib.import_module(f"vision_recipes.{COMMANDS[name.replace('_', '-')]}")
    exit_with(lambda: command.main(arguments))


if __name__ == "__main__":
    main()
